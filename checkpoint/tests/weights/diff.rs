//! Two checkpoints against each other.

use dsconform_checkpoint::writer::{Naming, WriteOptions, write};
use dsconform_checkpoint::{Findings, WeightFormat};
use dsconform_reference::Family;
use dsconform_tensor::{DType, Tensor, TensorFile};
use serde_json::json;

use crate::Written;

const EXPERT: &str = "model.layers.1.mlp.experts.7.up_proj.weight";
const SMALL_BLOCKS: WeightFormat = WeightFormat::fp8([8, 32], true);
const FORMATS: [WeightFormat; 6] = [
    WeightFormat::Plain(DType::F16),
    WeightFormat::BF16,
    WeightFormat::FP8,
    SMALL_BLOCKS,
    WeightFormat::Mxfp4,
    WeightFormat::NVFP4,
];

fn model(format: WeightFormat, naming: Naming) -> Written {
    let changes = json!({"hidden_size": 160, "moe_intermediate_size": 16, "n_routed_experts": 8, "num_hidden_layers": 2, "num_nextn_predict_layers": 0});
    Written::new(Family::V3, changes, &WriteOptions { format, naming, ..Default::default() })
}

fn published(format: WeightFormat) -> Written {
    model(format, Naming::Published)
}

fn edit(model: &Written, name: &str, change: impl Fn(usize, f64) -> f64) {
    let path = model.folder.path().join("model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    let tensor = file.tensors.get_mut(name).unwrap();
    let old = tensor.to_f64();
    *tensor = Tensor::from_fn(tensor.dtype(), tensor.shape(), |index| change(index, old[index]));
    file.write(&path).unwrap();
}

fn compare(a: &Written, b: &Written) -> Findings {
    a.open().compare(&b.open(), &|_, _| {}).unwrap().findings
}

#[track_caller]
fn expect_one_problem(a: &Written, b: &Written, words: &str) {
    for problems in [compare(a, b).problems, compare(b, a).problems] {
        assert!(problems.len() == 1 && problems[0].contains(words), "{problems:#?}");
    }
}

#[test]
fn honest_copies_pass_in_any_two_formats_and_layouts() {
    let [plain, fused] =
        [Naming::Native, Naming::Fused].map(|naming| FORMATS.map(|format| model(format, naming)));
    for (number, a) in plain.iter().enumerate() {
        for b in &fused[number..] {
            assert_eq!(compare(a, b).problems, [""; 0]);
        }
    }
}

#[test]
fn a_requantised_copy_passes() {
    for source in FORMATS[2..].iter().copied().map(published) {
        let config = std::fs::read_to_string(source.folder.path().join("config.json")).unwrap();
        for format in FORMATS {
            let copy = published(format);
            write(
                copy.folder.path(),
                &config,
                &source.weights(),
                &WriteOptions { format, ..Default::default() },
            )
            .unwrap();
            assert_eq!(compare(&source, &copy).problems, [""; 0]);
        }
    }
}

#[test]
fn one_doubled_or_halved_scale_fails() {
    let original = published(WeightFormat::BF16);
    for (format, ending, factor) in [
        (WeightFormat::FP8, "_scale_inv", 2.0),
        (SMALL_BLOCKS, "_scale_inv", 0.5),
        (WeightFormat::Mxfp4, "_scale_inv", 2.0),
        (WeightFormat::Mxfp4, "_scale_inv", 0.5),
        (WeightFormat::NVFP4, "_scale", 0.5),
        (WeightFormat::NVFP4, "_scale_2", 2.0),
    ] {
        let faulty = published(format);
        edit(
            &faulty,
            &format!("{EXPERT}{ending}"),
            |index, scale| if index == 0 { factor * scale } else { scale },
        );
        expect_one_problem(&original, &faulty, EXPERT);
        expect_one_problem(&published(format), &faulty, EXPERT);
    }
}

#[test]
fn small_and_disguised_faults_fail() {
    let original = published(WeightFormat::BF16);
    let scale = format!("{EXPERT}_scale_inv");
    let biased = published(WeightFormat::FP8);
    edit(&biased, &scale, |_, scale| 1.03 * scale);
    expect_one_problem(&original, &biased, "2 of 2 blocks");

    // Every weight honestly rounds to zero under so large a scale.
    edit(&biased, &scale, |_, _| 1e6);
    edit(&biased, EXPERT, |_, _| 0.0);
    expect_one_problem(&original, &biased, "relative error of 1.000");

    let tuned = published(WeightFormat::BF16);
    edit(&tuned, EXPERT, |index, value| if index == 165 { 1.008 * value } else { value });
    expect_one_problem(&original, &tuned, "element [1, 5]");
    edit(&tuned, EXPERT, |index, value| if index == 0 { f64::NAN } else { value });
    expect_one_problem(&tuned, &tuned, "NaN");
}

#[test]
fn settings_and_missing_tensors_are_reported() {
    let v3 = |changes, prediction_modules| {
        Written::new(Family::V3, changes, &WriteOptions { prediction_modules, ..Default::default() })
    };
    let original = v3(json!({}), true);
    expect_one_problem(&original, &v3(json!({"rope_theta": 5000}), true), "`attention.rotary.theta`");
    expect_one_problem(&original, &v3(json!({}), false), "its weights were lost");
    let undeclared = compare(&original, &v3(json!({"num_nextn_predict_layers": 0}), false));
    assert!(
        undeclared.problems.is_empty() && undeclared.warnings.concat().contains("`mtp.0."),
        "{undeclared:?}"
    );

    // Without the key, transformers scales the experts by 2.5.
    let [unscaled, keyless] = [(); 2].map(|()| v3(json!({"routed_scaling_factor": 1}), true));
    let path = keyless.folder.path().join("config.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("\"routed_scaling", "\"_"))
        .unwrap();
    expect_one_problem(&unscaled, &keyless, "once transformers fills in");

    let copy = v3(json!({}), true);
    let path = copy.folder.path().join("model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    let expert = file.tensors.remove(EXPERT).unwrap();
    file.write(&path).unwrap();
    expect_one_problem(&original, &copy, &format!("`{EXPERT}` is missing"));
    file.tensors.extend([EXPERT, "adapter.weight"].map(|name| (name.to_owned(), expert.clone())));
    file.write(&path).unwrap();
    expect_one_problem(&original, &copy, "`adapter.weight` is unexpected");
    let adapter = file.tensors.remove("adapter.weight").unwrap();
    file.tensors.insert("vision_tower.proj.weight".to_owned(), adapter);
    file.write(&path).unwrap();
    expect_one_problem(&original, &copy, "`vision_tower.proj` is missing");
}
