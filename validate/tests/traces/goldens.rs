//! The goldens can tell a wrong reference from a right one.

use dsconform_golden::Golden;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::blocks::mla::{LatentAttention, Sparsity};
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::blocks::rope::Layout;
use dsconform_reference::blocks::routing::{Method, Router};
use dsconform_reference::{Attention, ModelSettings};
use dsconform_reports::{StageResult, Verdict};
use dsconform_validate::GoldenModel;

fn golden(name: &str) -> Golden {
    Golden::all().unwrap().into_iter().find(|golden| golden.trace.name == name).unwrap()
}

/// The first stage at which the golden rejects a reference with these changed settings.
fn first_divergence(name: &str, change: impl Fn(&mut ModelSettings)) -> String {
    first_failure(&golden(name), change).name
}

fn first_failure(golden: &Golden, change: impl Fn(&mut ModelSettings)) -> StageResult {
    let model = GoldenModel::new(golden).unwrap();
    let mut settings = model.settings.clone();
    change(&mut settings);
    let stages = model.judge(&settings, None, 0).unwrap();
    stages.into_iter().find(|stage| stage.verdict == Verdict::Fail).expect(&golden.trace.name)
}

fn in_attention(change: fn(&mut LatentAttention)) -> impl Fn(&mut ModelSettings) {
    move |settings| settings.latent_attention_mut().for_each(change)
}

fn in_router(change: fn(&mut Router)) -> impl Fn(&mut ModelSettings) {
    move |settings| settings.experts_mut().for_each(|experts| change(&mut experts.router))
}

#[test]
fn rotation_and_softmax_scale_are_pinned() {
    for golden in ["transformers-5.27.1/v3.bfloat16", "vllm-0.15.1/v3.bfloat16"] {
        let stage = |change| first_divergence(golden, in_attention(change));
        assert_eq!(
            stage(|mla| mla.rotary.yarn.as_mut().unwrap().scales_softmax = false),
            "layers.0.attn.softmax_scale"
        );
        assert_eq!(stage(|mla| mla.rotary.yarn.as_mut().unwrap().amplitude = Some(1.0)), "layers.0.rope.cos");
        assert_eq!(stage(|mla| mla.rotary.layout = Layout::HalfSplit), "layers.0.attn.q_rope");
    }
}

#[test]
fn routing_is_pinned() {
    for golden in ["transformers-5.27.1/v3.bfloat16", "vllm-0.15.1/v3.float32"] {
        let stage = |change| first_divergence(golden, in_router(change));
        assert!(stage(|router| router.method = Method::GroupLimitedGreedy).ends_with("router.ids"));
        assert_eq!(stage(|router| router.scale *= 1.02), "layers.1.router.weights");
    }
}

#[test]
fn the_plain_model_does_not_explain_fp16_scaling() {
    let unscaled = |settings: &mut ModelSettings| settings.overflow_scaling = OverflowScaling::NONE;
    assert_eq!(first_divergence("vllm-0.15.1/v2-small-activations.float16", unscaled), "layers.0.ffn_in");
}

#[test]
fn hyper_connections_are_pinned() {
    for golden in ["transformers-5.27.1/v4.bfloat16", "vllm-0.35.0/v4.bfloat16"] {
        let stage =
            first_divergence(golden, |settings| settings.hyper_connections.as_mut().unwrap().iterations -= 1);
        assert_eq!(stage, "layers.0.attn_hc.comb");
        let stage = first_divergence(golden, |settings| {
            settings.hyper_connections.as_mut().unwrap().norm_epsilon = 3e-4
        });
        assert_eq!(stage, "layers.0.attn_hc.post");
    }
}

fn in_indexer(change: fn(&mut Indexer)) -> impl Fn(&mut ModelSettings) {
    move |settings| {
        settings.all_layers_mut().filter_map(|layer| layer.attention.indexer_mut()).for_each(change)
    }
}

#[test]
fn the_indexers_drop_keys_and_are_pinned() {
    for (name, layer, tokens_per_key, other_layout) in [
        ("transformers-5.27.1/v32.float32", 0, 1, in_indexer(|indexer| indexer.layout = Layout::Interleaved)),
        (
            "transformers-5.27.1/v4-compressed.float32",
            1,
            4,
            in_indexer(|indexer| indexer.layout = Layout::HalfSplit),
        ),
    ] {
        let stage = format!("layers.{layer}.indexer.ids");
        let ids = &golden(name).trace.stages[&stage];
        let visible = ids.shape()[0] / tokens_per_key;
        let kept = ids.row_len();
        let last_row = ids.to_i64().split_off(ids.element_count() - kept);
        assert!(visible >= 3 * kept && last_row.iter().any(|&id| id < (visible - kept) as i64), "{name}");
        assert_eq!(first_divergence(name, other_layout), stage);
    }
    let dense = in_attention(|mla| mla.sparsity = Sparsity::Dense);
    let mut without_ids = golden("transformers-5.27.1/v32.float32");
    without_ids.trace.stages.retain(|name, _| !name.ends_with("indexer.ids"));
    assert_eq!(first_failure(&without_ids, dense).name, "layers.0.attn.heads");
}

#[test]
fn a_ratio_128_entry_is_attended_to_from_token_127_on() {
    let golden = golden("transformers-5.27.1/v4-compressed.float32");
    let first = first_failure(&golden, |settings| {
        let Attention::Compressed(attention) = &mut settings.layers[2].attention else { unreachable!() };
        assert_eq!(std::mem::take(&mut attention.ratio), 128);
    });
    assert_eq!(first.name, "layers.2.attn.heads");
    assert_eq!(first.phases.values().filter_map(|phase| Some(phase.place?.position)).min(), Some(127));
}

#[test]
fn llama_4_scaling_is_pinned() {
    let plain = in_attention(|mla| mla.query_growth = None);
    assert_eq!(first_divergence("transformers-5.27.1/mistral.float32", plain), "layers.0.attn.heads");
}
