//! Checkpoints that real quantisers wrote: see `../quantizers/make.py`.

use dsconform_checkpoint::{Checkpoint, Depth, WeightFormat};
use dsconform_tensor::TensorFile;

use crate::{read, relative_error};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/quantizers");
const MATRIX: &str = "layers.0.ffn.w2";

#[test]
fn real_quantisers_are_read_as_they_read_themselves_and_raise_no_alarm() {
    let open = |name: &str| Checkpoint::open(&format!("{FOLDER}/{name}")).unwrap();
    let expanded = TensorFile::read(format!("{FOLDER}/expanded.safetensors").as_ref()).unwrap();
    for (name, format) in [
        ("modelopt-nvfp4", WeightFormat::NVFP4),
        ("compressed-tensors-nvfp4", WeightFormat::NVFP4),
        ("compressed-tensors-mxfp4a16", WeightFormat::Mxfp4),
        ("compressed-tensors-fp8_block", WeightFormat::Fp8 { block: [16, 32], power_of_two: false }),
    ] {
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
