//! V4.1: what its layers share, its Engram, its images, and the rounding that is part of it.

use dsconform_checkpoint::{Checkpoint, WeightFormat};
use dsconform_reference::profile::Quantization;
use dsconform_reference::{Attention, Family};
use dsconform_reports::Verdict;
use dsconform_tensor::DType;
use dsconform_validate::ValidateOptions;

use super::simulated::Simulated;
use super::{Bench, assert_diverges, assert_passes};

const SHORT: usize = 40;
/// Only a sample of this many tokens has replicas.
const LONG: usize = 300;

/// An engine that rounds as the model prescribes.
fn rounding(dtype: DType, tokens: usize) -> Simulated<'static> {
    let mut engine = Simulated::new(Family::V41, dtype, tokens);
    engine.misread = |settings| Quantization::V41.apply(settings);
    engine
}

fn recorded() -> Bench {
    rounding(DType::F32, SHORT).bench().with_recorded_trace(37)
}

#[test]
fn sound_engines_pass_whether_or_not_they_round() {
    for (dtype, tokens) in [(DType::F32, SHORT), (DType::BF16, SHORT), (DType::BF16, LONG)] {
        assert_passes(&rounding(dtype, tokens).bench().validate());
    }
    assert_passes(&Simulated::new(Family::V41, DType::BF16, SHORT).bench().validate());
}

#[test]
fn a_long_trace_fills_its_caches_from_the_streams_alone() {
    let stages = ["embed", ".out", "out_pre", "entries", "shared_keys", "queries", ".ids", "logits"];
    assert_passes(&rounding(DType::F32, LONG).bench().keep(&stages).validate());
}

#[test]
fn a_trace_without_the_rounded_values_is_no_pass() {
    let mut bench = rounding(DType::BF16, SHORT).bench();
    bench.trace.tensors.remove("layers.3.attn.shared_entries");
    let report = bench.validate();
    assert_eq!(report.verdict, Verdict::Inconclusive, "{report}");
    assert!(report.to_string().contains("It lacks `layers.3.attn.shared_entries`"), "{report}");
}

#[test]
fn fp4_does_not_hide_an_error_of_a_tenth_in_the_compressor() {
    let engine = rounding(DType::BF16, SHORT).editing("compressor.entries", &|_, _, value| 1.1 * value);
    let report = engine
        .bench()
        .try_validate(&ValidateOptions { skips_diagnosis: true, ..Default::default() })
        .unwrap();
    assert_diverges(&report, "layers.1.attn.shared_entries");
}

#[test]
fn a_selection_outside_the_candidate_blocks_fails() {
    let mut engine = rounding(DType::BF16, LONG);
    engine.misread = |settings| {
        Quantization::V41.apply(settings);
        let Attention::Compressed(attention) = &mut settings.layers[4].attention else { unreachable!() };
        attention.sharing.as_mut().unwrap().candidates = None;
    };
    let report = engine
        .bench()
        .try_validate(&ValidateOptions { skips_diagnosis: true, ..Default::default() })
        .unwrap();
    assert_diverges(&report, "layers.4.indexer.ids");
}

#[test]
fn a_run_starts_at_a_layer_that_shares_nothing_of_earlier_ones() {
    let mut bench = rounding(DType::BF16, SHORT).bench();
    let from = |layers: &str| ValidateOptions { layers: layers.parse().unwrap(), ..Default::default() };
    assert_passes(&bench.try_validate(&from("3..6")).unwrap());
    let error = format!("{:#}", bench.try_validate(&from("4..6")).unwrap_err());
    assert!(error.contains("of layer 3, so start there"), "{error}");
    bench.trace.tensors.remove("layers.2.out_pre");
    let error = format!("{:#}", bench.try_validate(&from("3..6")).unwrap_err());
    assert!(error.contains("needs `layers.2.out_pre`"), "{error}");
}

#[test]
fn a_recorded_golden_holds_a_copy_to_its_tables_and_its_tokenizer() {
    let mut bench = recorded();
    assert_passes(&bench.validate());
    let original = bench.path("original");
    std::fs::rename(bench.path("model"), &original).unwrap();
    let problems_of_diff = |bench: &Bench| {
        let [a, b] =
            [original.to_str().unwrap(), &bench.checkpoint()].map(|path| Checkpoint::open(path).unwrap());
        a.compare(&b, &|_, _| {}).unwrap().findings.problems.join("\n")
    };

    bench.store(WeightFormat::fp8([32, 32], true));
    assert_eq!(problems_of_diff(&bench), "");
    assert_passes(&bench.try_validate(&ValidateOptions { quantized: true, ..Default::default() }).unwrap());

    // Token 35 is not in the trace. It keeps the number of classes, but joins another.
    bench.store(WeightFormat::BF16);
    let tokenizer = bench.path("model/tokenizer.json");
    let text = std::fs::read_to_string(&tokenizer).unwrap();
    std::fs::write(&tokenizer, text.replace("\"t6 \"", "\"T5\"")).unwrap();
    assert!(problems_of_diff(&bench).contains("class of token 35 is 6 against 5"));
    assert!(bench.validate().to_string().contains("other token classes"));

    bench.scale("layers.3.engram.embed", 1.25);
    let report = bench.validate().to_string();
    assert!(report.contains("(`layers.3.engram.embed`, BF16) is not the golden's weight"), "{report}");
}

#[test]
fn the_embeddings_of_an_image_come_from_the_trace() {
    let mut bench = Bench::new("llama-cpp-python-0.3.38/v41-engram.float32");
    std::fs::write(bench.path("model/tokenizer.json"), &bench.trace.metadata["tokenizer"]).unwrap();
    let report = bench.validate();
    assert_passes(&report);
    assert!(report.to_string().contains("3 image tokens"), "{report}");
    bench.trace.tensors.remove("embed");
    assert!(bench.error().contains("is of an image, so the trace needs `embed`"));
}
