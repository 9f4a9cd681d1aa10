//! Traces that are so long that only some of their tokens have replicas.

use dsconform_reference::Family;
use dsconform_reports::{Phase, Verdict};
use dsconform_tensor::DType;
use dsconform_validate::ValidateOptions;

use super::simulated::Simulated;
use super::{COARSE, assert_diverges, assert_passes};

const TOKENS: usize = 300;

fn long(family: Family, dtype: DType) -> Simulated<'static> {
    Simulated::new(family, dtype, TOKENS)
}

#[test]
fn sound_traces_of_each_family_pass() {
    for family in [Family::V1, Family::V3, Family::V32, Family::V4] {
        assert_passes(&long(family, DType::F32).bench().validate());
    }
    let mut bench = long(Family::V3, DType::BF16).bench();
    for stages in [COARSE, &[".out", "logits"]] {
        bench = bench.keep(stages);
        assert_passes(&bench.validate());
    }
}

#[test]
fn one_wrong_element_of_any_token_fails() {
    let mut bench = long(Family::V3, DType::BF16).bench();
    // One token in five is sampled, so of these neighbours at most two can be.
    let stages = ["layers.0.attn_out", "layers.0.ffn_out", "layers.1.ffn_in", "layers.2.out"];
    for (token, stage) in (270..).zip(stages) {
        bench.edit(stage, |at, x| if at == token * 64 + 9 { x + 1.0 + x.abs() } else { x });
    }
    bench.edit("logits", |at, x| if at == 274 * 37 { f64::NAN } else { x });
    let report = bench.validate();
    for (token, name) in (270..).zip(stages.into_iter().chain(["logits"])) {
        let stage = report.stages.iter().find(|stage| stage.name == name).unwrap();
        assert_eq!(stage.verdict, Verdict::Fail, "{report}");
        assert!(stage.phases[&Phase::Prefill].place.unwrap().position <= token, "{report}");
    }
    assert_eq!(report.phases[&Phase::Prefill].place.unwrap().position, 270);
}

#[test]
fn a_token_that_rounds_little_cannot_hide_a_typical_error() {
    let first_is_off = |at: usize, shape: &[usize], x: f64| {
        if shape[0] > 1 && at < 64 { x * [0.96, 1.04][at % 2] } else { x }
    };
    let mut engine = long(Family::V3, DType::BF16).editing("attn_out", &first_is_off);
    // Large logits make attention noisy, except for the first token, which has one key.
    engine.config["rope_scaling"]["mscale_all_dim"] = 12.into();
    engine.config["rope_scaling"]["mscale"] = 12.into();
    let bench = engine.bench();
    let report =
        bench.try_validate(&ValidateOptions { skips_diagnosis: true, ..Default::default() }).unwrap();
    for stage in &report.stages {
        assert_eq!(stage.verdict == Verdict::Fail, stage.name.ends_with("attn_out"), "{report}");
    }
}

#[test]
fn one_wrong_selection_fails() {
    for token in [100, 101, 102] {
        let mut bench = long(Family::V32, DType::BF16).bench();
        bench.edit("layers.1.indexer.ids", |at, id| if at / 5 == token { (at % 5) as f64 } else { id });
        assert_diverges(&bench.validate(), "layers.1.indexer.ids");
    }
}

#[test]
fn a_fault_that_starts_late_is_located_and_a_setting_is_named() {
    let late = |_: usize, _: &[usize], position: f64| position.min(280.0);
    let report = long(Family::V3, DType::F32).editing("rope.positions", &late).bench().validate();
    assert_diverges(&report, "layers.0.attn_out");
    assert_eq!(report.phases[&Phase::Prefill].place.unwrap().position, 281, "{report}");

    let report =
        long(Family::V3, DType::F32).editing("softmax_scale", &|_, _, scale| 1.02 * scale).bench().validate();
    assert_eq!(report.explanation.description.unwrap(), "The softmax scale is 1.02 times the config's.");
}
