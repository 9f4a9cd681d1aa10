//! Values and products in every format.

use dsconform_checkpoint::writer::{Naming, WriteOptions, write_synthetic};
use dsconform_checkpoint::{Checkpoint, WeightFormat, presets};
use dsconform_reference::math::{matrix, values};
use dsconform_reference::{Family, Linear, Weights, weight_specs};
use dsconform_tensor::{DType, Generator, TensorFile};
use serde_json::json;

use crate::{Written, read, relative_error};

const FAMILIES: [Family; 5] = [Family::V1, Family::V2, Family::V3, Family::V32, Family::V4];
const NAMINGS: [Naming; 4] = [Naming::Published, Naming::Native, Naming::Stacked, Naming::Fused];
const QUANTIZED: [WeightFormat; 4] = [
    WeightFormat::fp8([5, 9], false),
    WeightFormat::fp8([128, 128], true),
    WeightFormat::Mxfp4,
    WeightFormat::NVFP4,
];

#[test]
fn every_layout_gives_back_the_weights_and_one_fingerprint() {
    for family in FAMILIES {
        let fingerprints = NAMINGS.map(|naming| {
            let written = Written::new(
                family,
                json!({}),
                &WriteOptions { naming, shard_bytes: 9000, ..Default::default() },
            );
            let weights = written.weights();
            for spec in weight_specs(&written.settings) {
                assert_eq!(weights.tensor(&spec.name).unwrap().dims(), spec.shape);
                assert_eq!(
                    read(&weights, &spec.name),
                    read(&written.exact, &spec.name),
                    "{naming:?} {}",
                    spec.name
                );
            }
            assert_ne!(weights.fingerprint("layers.1.").unwrap(), weights.fingerprint("layers.2.").unwrap());
            weights.fingerprint("").unwrap()
        });
        assert!(fingerprints.iter().all(|fingerprint| *fingerprint == fingerprints[0]));
    }
}

#[test]
fn quantised_weights_come_back_in_every_layout_with_scales_in_other_shards() {
    for (family, naming) in
        [Family::V32, Family::V4].into_iter().flat_map(|family| NAMINGS.map(|naming| (family, naming)))
    {
        for format in QUANTIZED {
            let options = WriteOptions { naming, format, shard_bytes: 3000, ..Default::default() };
            let written = Written::new(family, json!({}), &options);
            let weights = written.weights();
            assert_eq!(weights.format_of("layers.1.ffn.experts.5.w3").unwrap(), format);
            for spec in weight_specs(&written.settings) {
                let error = relative_error(&read(&weights, &spec.name), &read(&written.exact, &spec.name));
                let allowed = 2.0 * weights.format_of(&spec.name).unwrap().relative_error();
                assert!(error <= allowed, "{format} {naming:?} {}: {error}", spec.name);
            }
        }
    }
}

/// Two column tiles with a ragged end, an odd width, and rows that fill no whole tile.
fn wide(format: WeightFormat) -> Written {
    let changes = json!({"hidden_size": 603, "intermediate_size": 200, "num_hidden_layers": 1, "num_nextn_predict_layers": 0});
    Written::new(Family::V3, changes, &WriteOptions { format, ..Default::default() })
}

#[test]
fn a_format_costs_the_error_that_it_states() {
    for format in QUANTIZED.into_iter().skip(1).chain([WeightFormat::FP8]) {
        let written = wide(format);
        let name = "layers.0.ffn.w1";
        let error = relative_error(&read(&written.weights(), name), &read(&written.exact, name));
        assert!((error / format.relative_error() - 1.0).abs() < 0.06, "{format}: {error}");
    }
}

#[test]
fn products_equal_those_of_the_expanded_matrix_in_any_batch() {
    let plain = [DType::F32, DType::F16, DType::BF16].map(WeightFormat::Plain);
    let random = std::cell::RefCell::new(Generator::new(2, "x"));
    let x = matrix(135, 603, |_, _| random.borrow_mut().bell()).unwrap();
    for format in QUANTIZED.into_iter().chain(plain) {
        let written = wide(format);
        let weights = written.weights();
        let linear = weights.linear("layers.0.ffn.w1").unwrap();
        let expanded = weights.tensor("layers.0.ffn.w1").unwrap();
        let all = values(&linear.apply(&x).unwrap()).unwrap();
        assert!(
            relative_error(&all, &values(&Linear::apply(&expanded, &x).unwrap()).unwrap()) < 1e-14,
            "{format}"
        );
        for rows in [1, 2, 7] {
            assert_eq!(
                values(&linear.apply(&x.narrow(0, 3, rows).unwrap()).unwrap()).unwrap(),
                all[600..][..200 * rows]
            );
        }
        assert!(linear.rows(200..201).is_err());
    }
}

#[test]
fn a_nan_weight_gives_nan_even_against_zero() {
    let written = wide(WeightFormat::FP8);
    let path = written.folder.path().join("model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    file.tensors.get_mut("model.layers.0.mlp.gate_proj.weight").unwrap().storage_mut()[7 * 603 + 602] = 0x7f;
    file.write(&path).unwrap();
    let weights = written.weights();
    let y = weights.linear("layers.0.ffn.w1").unwrap().apply(&matrix(1, 603, |_, _| 0.0).unwrap()).unwrap();
    let y = values(&y).unwrap();
    assert_eq!(Vec::from_iter((0..200).filter(|&row| y[row].is_nan())), [7]);
}

#[test]
fn synthetic_matrices_keep_the_size_of_their_input() {
    let config =
        presets::small_keys(Family::V4, json!({"hidden_size": 256, "moe_intermediate_size": 64})).to_string();
    for format in [WeightFormat::FP8, WeightFormat::Mxfp4, WeightFormat::NVFP4] {
        let folder = tempfile::tempdir().unwrap();
        write_synthetic(folder.path(), &config, 1..2, format).unwrap();
        let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
        let weights = checkpoint.weights(&checkpoint.config().settings(None).unwrap());
        let gain = |name| read(&weights, name).iter().map(|value| value * value).sum::<f64>() / 64.0;
        assert!((0.5..3.0).contains(&gain("layers.1.ffn.experts.3.w1")), "{format}");
        assert_eq!(gain("layers.2.ffn.experts.3.w1"), 0.0);
    }
}
