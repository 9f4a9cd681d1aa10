//! Traces that are too short for some part of attention to matter.

use dsconform_reference::Family;
use dsconform_reports::{ValidateReport, Verdict};
use dsconform_tensor::DType;
use dsconform_validate::ValidateOptions;
use serde_json::{Value, json};

use super::bench::Bench;
use super::simulated::Simulated;
use super::{COARSE, V3, assert_passes, layers};

fn simulated(family: Family, tokens: usize, key: &str, value: Value) -> Bench {
    let mut engine = Simulated::new(family, DType::F32, tokens);
    engine.config[key] = value;
    engine.bench()
}

#[track_caller]
fn assert_only_gap(report: &ValidateReport, words: &str) {
    let is_named = matches!(&report.gaps[..], [only] if only.message.contains(words));
    assert!(report.verdict == Verdict::Inconclusive && is_named, "{report}");
}

#[test]
fn an_indexer_that_drops_too_few_keys_is_not_judged() {
    let of_length = |tokens| simulated(Family::V32, tokens, "index_topk", json!(30));
    for tokens in [20, 33] {
        assert_only_gap(&of_length(tokens).validate(), "`indexer.ids` and a sequence of 34 tokens");
    }
    assert_passes(&of_length(34).validate());
    assert_only_gap(&of_length(34).keep(COARSE).validate(), "the indexer");
    assert_only_gap(&simulated(Family::V4, 40, "index_topk", json!(10)).validate(), "the indexer of layer 1");
}

#[test]
fn sketches_vouch_for_an_idle_indexer() {
    let mut bench = simulated(Family::V32, 7, "index_topk", json!(30)).with_recorded_trace(5);
    assert_passes(&bench.validate());
    bench.scale("layers.1.indexer.wq_b", -1.0);
    assert_eq!(bench.validate().verdict, Verdict::Fail);
    let unsketched = ValidateOptions { skips_sketches: true, ..Default::default() };
    assert_only_gap(&bench.try_validate(&unsketched).unwrap(), "the indexer");
}

#[test]
fn other_idle_parts_of_attention_are_gaps_of_their_own_layers() {
    let bench = simulated(Family::V4, 40, "compress_ratios", json!([0, 4, 41]));
    assert_only_gap(&bench.validate(), "the compressor of layer 2. It needs a sequence of 41 tokens");
    assert_passes(&bench.try_validate(&layers("0..2")).unwrap());
    assert_only_gap(&simulated(Family::V4, 40, "sliding_window", json!(40)).validate(), "the sliding window");
    let scaling = json!({"beta": 0.1, "original_max_position_embeddings": 8});
    assert_only_gap(&simulated(Family::V3, 8, "llama_4_scaling", scaling).validate(), "position 8");
    assert_only_gap(&Bench::new(V3).with_recorded_trace(1).keep(COARSE).validate(), "the queries and keys");
}
