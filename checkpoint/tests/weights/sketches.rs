//! Copies against the sketches of their original.

use std::collections::BTreeMap;

use dsconform_checkpoint::writer::{Naming, WriteOptions, write};
use dsconform_checkpoint::{Checkpoint, CheckpointWeights, Derivation, Module, Sketch, WeightFormat};
use dsconform_reference::Family;
use dsconform_reference::math::{tensor, values};
use dsconform_tensor::{DType, TensorFile};
use serde_json::json;

use crate::Written;

const UP: &str = "layers.0.ffn.w3";
const STORED_UP: &str = "model.layers.0.mlp.up_proj.weight";
const SIDE: usize = 384;
const FORMATS: [WeightFormat; 5] = [
    WeightFormat::Plain(DType::F16),
    WeightFormat::FP8,
    WeightFormat::fp8([128, 128], true),
    WeightFormat::Mxfp4,
    WeightFormat::NVFP4,
];

/// One dense layer, whose MLP has matrices of 3 by 3 blocks.
fn original() -> Written {
    let changes = json!({"hidden_size": SIDE, "intermediate_size": SIDE, "num_hidden_layers": 1});
    Written::new(Family::V2, changes, &WriteOptions::default())
}

fn sketches(weights: &CheckpointWeights) -> BTreeMap<String, Sketch> {
    let all =
        [Module::Embedding, Module::Layer(0), Module::Head].map(|module| weights.sketches(module).unwrap());
    let stored = |(name, sketch): (_, Sketch)| (name, Sketch::from_numbers(&sketch.to_numbers()).unwrap());
    all.into_iter().flatten().map(stored).collect()
}

impl Written {
    /// Changes a weight, given each element's row and column and all the old values.
    fn change(&mut self, name: &str, new: impl Fn(usize, usize, &[f64]) -> f64) {
        let old = values(&self.exact.0[name]).unwrap();
        let new = (0..old.len()).map(|at| new(at / SIDE, at % SIDE, &old)).collect();
        self.exact.0.insert(name.to_owned(), tensor(new, (SIDE, SIDE)).unwrap());
    }

    fn store(&self, format: WeightFormat, naming: Naming) {
        let config = std::fs::read_to_string(self.folder.path().join("config.json")).unwrap();
        write(
            self.folder.path(),
            &config,
            &self.exact,
            &WriteOptions { format, naming, ..Default::default() },
        )
        .unwrap();
    }
}

#[test]
fn sound_copies_pass_with_outliers_and_zeros_and_after_requantisation() {
    let mut model = original();
    model.change(UP, |row, column, old| {
        let factor = if column % 97 == 5 { 60.0 } else { 1.0 } * if row % 50 == 7 { 1e-3 } else { 1.0 };
        if row >= 300 { 0.0 } else { factor * old[row * SIDE + column] }
    });
    model.change("layers.0.ffn.w1", |_, _, _| 0.0);
    let exact = model.exact.clone();
    for source in [WeightFormat::BF16, WeightFormat::FP8, WeightFormat::Mxfp4] {
        model.exact = exact.clone();
        model.store(source, Naming::Published);
        let weights = model.weights();
        let sketches = sketches(&weights);
        assert_eq!(weights.departures(&sketches, Derivation::Converted).unwrap(), [""; 0]);
        for (name, own) in &mut model.exact.0 {
            *own = dsconform_reference::Weights::tensor(&weights, name).unwrap();
        }
        for format in FORMATS {
            model.store(format, Naming::Fused);
            assert_eq!(
                model.weights().departures(&sketches, Derivation::Quantized).unwrap(),
                [""; 0],
                "{source} to {format}"
            );
        }
    }
}

#[test]
fn the_output_of_real_quantisers_passes() {
    let weights = |name: &str| {
        let checkpoint =
            Checkpoint::open(&format!("{}/tests/quantizers/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        checkpoint.weights(&checkpoint.config().settings(None).unwrap())
    };
    let sketches = sketches(&weights("original"));
    for name in [
        "modelopt-nvfp4",
        "compressed-tensors-nvfp4",
        "compressed-tensors-mxfp4a16",
        "compressed-tensors-fp8_block",
    ] {
        assert_eq!(weights(name).departures(&sketches, Derivation::Quantized).unwrap(), [""; 0], "{name}");
        assert_eq!(weights(name).defects(Module::Layer(0)).unwrap(), [""; 0], "{name}");
        assert!(!weights(name).departures(&sketches, Derivation::Converted).unwrap().is_empty(), "{name}");
    }
}

#[test]
fn wrong_scales_and_moved_values_are_named_in_every_format() {
    type Change = fn(usize, usize, &[f64]) -> f64;
    let changes: [(Change, &str); 5] = [
        (|row, column, old| 1.1 * old[row * SIDE + column], "its values are 1."),
        (|row, column, old| 0.9 * old[row * SIDE + column], "its values are 0."),
        (
            |row, column, old| {
                old[row * SIDE + column] * if (row / 128, column / 128) == (1, 2) { 2.0 } else { 1.0 }
            },
            "the 128 columns from 256",
        ),
        (|row, column, old| old[row * SIDE + (column ^ 1)], "projections"),
        (|row, column, old| -old[row * SIDE + column], "projections"),
    ];
    let mut model = original();
    let sketches = sketches(&model.weights());
    let exact = model.exact.clone();
    for (change, cause) in changes {
        model.exact = exact.clone();
        model.change(UP, change);
        for format in FORMATS {
            model.store(format, Naming::Published);
            let problems = model.weights().departures(&sketches, Derivation::Quantized).unwrap();
            assert!(
                matches!(&problems[..], [only] if only.contains(STORED_UP) && only.contains(cause)),
                "{format}: {problems:#?}"
            );
        }
    }
}

#[test]
fn one_element_of_a_lossless_copy_counts_and_a_huge_scale_excuses_nothing() {
    let mut model = original();
    let sketches = sketches(&model.weights());
    model.change(UP, |row, column, old| {
        old[row * SIDE + column] * if (row, column) == (200, 9) { 1.02 } else { 1.0 }
    });
    model.store(WeightFormat::BF16, Naming::Native);
    assert_eq!(model.weights().departures(&sketches, Derivation::Quantized).unwrap().len(), 1);

    model.store(WeightFormat::FP8, Naming::Published);
    let path = model.folder.path().join("model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    file.tensors.get_mut(STORED_UP).unwrap().storage_mut().fill(0);
    file.tensors.get_mut(&format!("{STORED_UP}_scale_inv")).unwrap().elements_mut::<f32>().fill(1e6);
    file.write(&path).unwrap();
    assert!(
        model.weights().departures(&sketches, Derivation::Quantized).unwrap()[0].contains("0.0000 times")
    );
}

/// Goldens store these numbers.
#[test]
fn the_sketch_of_a_weight_never_changes() {
    let numbers = sketches(&original().weights())[UP].to_numbers();
    assert_eq!((numbers.len(), &numbers[..3]), (3 + 32 + 6, &[1.0 / 128.0, 384.0, 384.0][..]));
    assert_eq!(
        [numbers[3], numbers[34], numbers[35], numbers[40]],
        [-2.850699, -3.040777, 2025.3541, 2035.3081]
    );
}
