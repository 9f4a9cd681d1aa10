//! What llama.cpp computed with each sample, under its default settings: a float16 KV cache and flash attention.

use std::fs;

use dsconform_tensor::TensorFile;

use crate::gguf::{MODELS, parsed, sample, tensor};
use crate::{Model, Run};

fn validate(checkpoint: &str, trace: &str) -> Run {
    Model(tempfile::tempdir().unwrap()).run(&["validate", checkpoint, "--golden", trace])
}

#[test]
fn sound_runs_pass_in_prefill_and_decode() {
    for name in MODELS {
        println!("{name}");
        let run = validate(&sample(&format!("{name}.gguf")), &sample(&format!("{name}.safetensors")));
        run.passes();
        assert_eq!(
            [&run.json["phases"]["prefill"]["verdict"], &run.json["phases"]["decode"]["verdict"]],
            ["pass"; 2]
        );
    }
    Model::original_of("v3").run(&["validate", ".", "--golden", &sample("v3.safetensors")]).passes();
}

#[test]
fn the_allowance_for_quantised_activations_hides_no_small_fault() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("trace.safetensors");
    let mut trace = TensorFile::read(sample("v3-q4_k_m.safetensors").as_ref()).unwrap();
    trace.tensors.get_mut("layers.1.attn_out").unwrap().rewrite(|_, value| 1.02 * value);
    trace.write(&path).unwrap();
    let run = validate(&sample("v3-q4_k_m.gguf"), path.to_str().unwrap());
    run.expect(1, &run.json["first_divergence"], &["layers.1.attn_out"]);
}

#[test]
fn nor_does_it_hide_a_rotary_base_that_is_2_percent_off() {
    let scratch = tempfile::tempdir().unwrap();
    let mut file = parsed("v3-q4_k_m");
    let base = file.metadata.get_mut("deepseek2.rope.freq_base").unwrap();
    *base = (1.02 * base.as_f64().unwrap()).into();
    let changed = file.write(&scratch.path().join("changed"), 1).unwrap();
    let run = validate(changed.to_str().unwrap(), &sample("v3-q4_k_m.safetensors"));
    run.expect(1, &run.json["first_divergence"], &["layers.0.attn.q_rope"]);
}

#[test]
fn the_logits_of_llama_perplexity_are_a_golden() {
    let (model, base) = (Model::original_of("v3"), sample("v3.kld"));
    let run = validate(&sample("v3.gguf"), &base);
    run.passes();
    assert_eq!(run.json["tokens"], 48);

    let mut file = parsed("v3");
    tensor(&mut file, "blk.0.ffn_norm.weight").bytes.rotate_left(4);
    let changed = file.write(&model.path("changed"), 1).unwrap();
    let run = validate(changed.to_str().unwrap(), &base);
    run.expect(1, &run.json["first_divergence"], &["top_log_probabilities"]);

    let bytes = fs::read(&base).unwrap();
    for (length, cause) in [(12, "stopped before"), (bytes.len() - 1, "truncated")] {
        fs::write(model.path("cut"), &bytes[..length]).unwrap();
        model.run(&["validate", &sample("v3.gguf"), "--golden", "cut"]).refuses(&["cut", cause]);
    }
}
