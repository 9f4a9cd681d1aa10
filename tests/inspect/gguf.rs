//! GGUF files from llama.cpp's own converter and quantiser: see `golden/capture/gguf_samples.py`.

use std::fs;

use dsconform_checkpoint::writer::{GgufFile, GgufTensor, WriteOptions, write};
use dsconform_checkpoint::{BlockType, Checkpoint, SeededWeights, WeightFormat, parse_config};
use dsconform_tensor::{DType, FloatFormat, Generator, QuantizedMatrix, Quantizer, ScaleRule};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Model, Run};

pub const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/inspect/samples/gguf");
pub const MODELS: [&str; 9] = ["v1", "v2-lite", "v2-old", "v3", "v3-q4_k_m", "v32", "glm", "v4", "v41"];

pub fn sample(file: &str) -> String {
    format!("{SAMPLES}/{file}")
}

fn json(file: &str) -> Value {
    serde_json::from_slice(&fs::read(sample(file)).unwrap()).unwrap()
}

pub fn parsed(name: &str) -> GgufFile {
    GgufFile::parse(&fs::read(sample(&format!("{name}.gguf"))).unwrap()).unwrap()
}

pub fn tensor<'a>(file: &'a mut GgufFile, name: &str) -> &'a mut GgufTensor {
    file.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
}

impl Model {
    /// The checkpoint that the sample `name` was converted from, before any quantisation.
    pub fn original_of(name: &str) -> Self {
        let entry = &json("index.json")["originals"][name];
        let config = entry["config"].to_string();
        let recipe = serde_json::from_value(entry["weights"].clone()).unwrap();
        let weights = SeededWeights::new(&parse_config(&config).unwrap(), &recipe).unwrap();
        let model = Self(tempfile::tempdir().unwrap());
        write(model.0.path(), &config, &weights, &WriteOptions::default()).unwrap();
        if let Some(tokenizer) = entry["tokenizer"].as_str() {
            fs::write(model.path("tokenizer.json"), tokenizer).unwrap();
            // The converter takes Engram's tables only in MXFP8, and widens them again.
            model.edit_shard("model.safetensors", |file| {
                for (_, table) in
                    file.tensors.iter_mut().filter(|(name, _)| name.ends_with("engram.embed.weight"))
                {
                    let rounded = QuantizedMatrix::new(
                        &table.to_f64(),
                        32,
                        Quantizer::fp8(32, ScaleRule::PowerOfTwo),
                        1,
                    )
                    .values();
                    table.rewrite(|index, _| rounded[index]);
                }
            });
        }
        model
    }

    /// Writes `copy.gguf` into this checkpoint's folder, and compares the two.
    pub fn diff_with(&self, file: &GgufFile) -> Run {
        file.write(&self.path("copy"), 1).unwrap();
        self.run(&["diff", ".", "copy.gguf"])
    }

    pub fn validate_copy(&self) -> Run {
        self.run(&["validate", "copy.gguf", "--golden", "golden", "--quantized", "--no-diagnosis"])
    }
}

#[test]
fn every_architecture_is_its_original() {
    for name in MODELS {
        println!("{name}");
        let original = Model::original_of(name);
        original.diff_with(&parsed(name)).passes();
        original.run(&["inspect", &sample(&format!("{name}.gguf")), "--scan"]).passes_cleanly();
        original.run(&["diff", "copy.gguf", "."]).passes();
        original.record_longer();
        let run = original.validate_copy();
        run.passes();
        assert!(run.json["sketched_weights"].as_u64().unwrap() > 30);
    }
}

#[test]
fn a_golden_of_a_gguf_holds_for_its_original() {
    for name in ["v1", "v3", "v32"] {
        let original = Model::original_of(name);
        original
            .run(&["record", &sample(&format!("{name}.gguf")), "--tokens", "1,2,3", "-o", "golden"])
            .passes();
        original.run(&["validate", ".", "--golden", "golden"]).passes();
    }
}

#[test]
fn every_type_decodes_to_the_bits_that_the_gguf_package_gives() {
    const BLOCKS: usize = 2048;
    let expected = json("decoded.json");
    assert_eq!(expected.as_object().unwrap().len(), BlockType::all().count());
    for kind in BlockType::all() {
        let mut generator = Generator::new(0, &kind.to_string());
        let blocks =
            Vec::from_iter((0..BLOCKS * kind.bytes() / 8).flat_map(|_| generator.word().to_le_bytes()));
        let values =
            kind.decoded(&blocks).into_iter().map(|value| if value.is_nan() { f32::NAN } else { value });
        let hash = Sha256::digest(Vec::from_iter(values.flat_map(f32::to_le_bytes)));
        assert_eq!(
            String::from_iter(hash.iter().map(|byte| format!("{byte:02x}"))),
            expected[kind.to_string()],
            "{kind}"
        );
    }
}

#[test]
fn every_type_passes_when_it_is_sound_and_fails_when_it_is_not() {
    const TENSOR: &str = "blk.1.ffn_up_shexp.weight";
    const PUBLISHED: &str = "model.layers.1.mlp.shared_experts.up_proj.weight";
    let [original, smaller, shuffled] = [(); 3].map(|()| Model::original_of("v3-q4_k_m"));
    let edit = |model: &Model, edit: &dyn Fn(&[f64], usize) -> f64| {
        model.edit_shard("model.safetensors", |file| {
            let matrix = file.tensors.get_mut(PUBLISHED).unwrap();
            let values = matrix.to_f64();
            matrix.rewrite(|index, _| edit(&values, index));
        });
    };
    edit(&smaller, &|values, index| values[index] / 1.25);
    edit(&shuffled, &|values, index| values[values.len() - 1 - index]);
    let mut file = parsed("v3-q4_k_m");
    // Plain FP8 has no scale, so weights this small are subnormal in it.
    for quantized in parsed("types").tensors.into_iter().filter(|own| own.name != "F8_E4M3") {
        println!("{}", quantized.name);
        let is_coarse = quantized.format.relative_error() > 0.5;
        *tensor(&mut file, TENSOR) = GgufTensor { name: TENSOR.to_owned(), ..quantized };
        shuffled.diff_with(&file).fails(&[TENSOR]);
        let sound = original.diff_with(&file);
        if is_coarse {
            sound.expect(2, &sound.json["warnings"][0]["message"], &["too little"]);
        } else {
            sound.passes();
            smaller.diff_with(&file).fails(&[TENSOR, "times as large"]);
        }
    }
}

#[test]
fn scales_that_an_importance_matrix_has_fitted_pass() {
    // Q5_0, with one block in each row. A block starts with its float16 scale.
    const KEYS: &str = "blk.1.attn_k_b.weight";
    let original = Model::original_of("v3-q4_k_m");
    let with_factors = |factor: fn(usize) -> f64| {
        let mut file = parsed("v3-q4_k_m");
        for (index, block) in tensor(&mut file, KEYS).bytes.chunks_mut(22).enumerate() {
            let scale = FloatFormat::F16.decode(u16::from_le_bytes([block[0], block[1]]).into());
            block[..2]
                .copy_from_slice(&(FloatFormat::F16.encode(factor(index) * scale) as u16).to_le_bytes());
        }
        original.diff_with(&file)
    };
    with_factors(|block| if block == 5 { 0.82 } else { 1.0 }).passes();
    with_factors(|block| if block % 2 == 0 { 0.9 } else { 1.02 }).passes();
    with_factors(|block| if block == 5 { 0.5 } else { 1.0 }).fails(&[KEYS]);
    with_factors(|_| 0.9).fails(&[KEYS, "times as large"]);
}

#[test]
fn a_damaged_expert_is_named_though_no_token_need_reach_it() {
    let original = Model::original_of("v3-q4_k_m");
    original.record_longer();
    let damaged = |damage: &dyn Fn(&mut [u8], usize)| {
        let mut file = parsed("v3-q4_k_m");
        let stack = tensor(&mut file, "blk.1.ffn_up_exps.weight");
        assert_eq!(stack.format, WeightFormat::Blocks(BlockType::named("Q4_K").unwrap()));
        let size = stack.bytes.len() / stack.shape[0];
        damage(&mut stack.bytes[2 * size..], size);
        file
    };
    let raise = |bytes: &mut [u8], size: usize| {
        for half in bytes[..size].chunks_mut(144).flat_map(|block| block[..4].chunks_mut(2)) {
            DType::F16.encode(1.25 * DType::F16.decode(half), half);
        }
    };
    original.diff_with(&damaged(&raise)).fails(&["ffn_up_exps", "experts.2.w3", "1.24"]);
    original.validate_copy().fails(&["experts.2.w3", "times as large"]);
    original
        .diff_with(&damaged(&|bytes, size| bytes.rotate_left(size)))
        .finds(&["experts.2.w3", "the values of expert 3"]);
    original.validate_copy().finds(&["experts.2.w3"]);
    // One block of 256 values takes another's place.
    original
        .diff_with(&damaged(&|bytes, _| bytes.copy_within(0..144, 7 * 144)))
        .fails(&["experts.2.w3", "[7, 0]"]);
}

#[test]
fn text_is_cut_as_llama_cpp_cuts_it() {
    let checkpoint = Checkpoint::open(&sample("v3.gguf")).unwrap();
    for (text, ids) in json("index.json")["tokens"].as_object().unwrap() {
        assert_eq!(Value::from(checkpoint.tokenize(text).unwrap()), *ids, "{text}");
    }
    let error = Checkpoint::open(&sample("v1.gguf")).unwrap().tokenize("text").unwrap_err();
    assert!(error.to_string().contains("v1.gguf: its tokenizer is missing"), "{error}");
}
