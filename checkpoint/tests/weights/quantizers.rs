//! Checkpoints that real quantisers wrote: see `../quantizers/make.py`.

use std::fs;
use std::path::Path;

use dsconform_checkpoint::{Checkpoint, Depth, WeightFormat};
use dsconform_tensor::{DType, TensorFile};

use crate::{read, relative_error};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/quantizers");
const MATRIX: &str = "layers.0.ffn.w2";

const fn fp8(block: [usize; 2]) -> WeightFormat {
    WeightFormat::fp8(block, false)
}

const COPIES: [(&str, WeightFormat); 12] = [
    ("modelopt-nvfp4", WeightFormat::NVFP4),
    ("modelopt-w4a8_nvfp4", WeightFormat::nvfp4(32, true)),
    ("modelopt-mxfp8", WeightFormat::MXFP8),
    ("modelopt-fp8", fp8([WeightFormat::WHOLE; 2])),
    ("modelopt-fp8_per_channel", fp8([1, WeightFormat::WHOLE])),
    ("modelopt-fp8_pb_wo", fp8([16, 16])),
    ("compressed-tensors-nvfp4", WeightFormat::NVFP4),
    ("compressed-tensors-mxfp4a16", WeightFormat::Mxfp4),
    ("compressed-tensors-mxfp8", WeightFormat::MXFP8),
    ("compressed-tensors-fp8", fp8([WeightFormat::WHOLE; 2])),
    ("compressed-tensors-fp8_dynamic", fp8([1, WeightFormat::WHOLE])),
    ("compressed-tensors-fp8_block", fp8([16, 32])),
];

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(&Path::new(FOLDER).join(name).to_string_lossy()).unwrap()
}

#[test]
fn real_quantisers_are_read_as_they_read_themselves_and_raise_no_alarm() {
    let expanded = TensorFile::read(format!("{FOLDER}/expanded.safetensors").as_ref()).unwrap();
    for (name, format) in COPIES {
        let checkpoint = open(name);
        let theirs = &expanded.tensors[name];
        let weights = checkpoint.weights(&checkpoint.config().settings(None).unwrap());
        assert_eq!(weights.format_of(MATRIX).unwrap(), format);
        let error = relative_error(&read(&weights, MATRIX), &theirs.to_f64());
        assert!(error <= theirs.dtype().float_format().unwrap().epsilon(), "{name}: {error}");

        let inspected = checkpoint.inspect(Depth::Values, &|_, _| {}).unwrap().findings;
        let compared = open("original").compare(&checkpoint, &|_, _| {}).unwrap().findings;
        assert_eq!([inspected.problems, inspected.warnings, compared.problems].concat(), [""; 0], "{name}");
    }
}

#[test]
fn a_raised_scale_is_found_in_each() {
    for (name, _) in COPIES {
        let copy = tempfile::tempdir().unwrap();
        for file in fs::read_dir(Path::new(FOLDER).join(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
        }
        let shard = copy.path().join("model.safetensors");
        let mut file = TensorFile::read(&shard).unwrap();
        let scales = file.tensors.get_mut("model.layers.0.mlp.down_proj.weight_scale").unwrap();
        let is_exponent = scales.dtype() == DType::U8;
        // NVFP4's largest block scale is the largest that e4m3 has.
        scales.rewrite(|_, scale| if is_exponent { scale + 1.0 } else { (1.25 * scale).min(448.0) });
        file.write(&shard).unwrap();
        let compared = open("original").compare(&open(&copy.path().to_string_lossy()), &|_, _| {}).unwrap();
        let problems = compared.findings.problems;
        assert!(problems.len() == 1 && problems[0].contains("down_proj"), "{name}: {problems:?}");
    }
}

#[test]
fn an_unknown_format_is_refused_by_name() {
    let error = open("compressed-tensors-mxfp6a16").inspect(Depth::Headers, &|_, _| {}).unwrap_err();
    assert!(error.to_string().contains("FP6 quantisation is not supported"), "{error}");
}
