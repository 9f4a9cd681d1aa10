//! The goldens can tell a wrong reference from a right one.

use dsconform_conformance::{GoldenModel, Outcome};
use dsconform_golden::Golden;
use dsconform_reference::blocks::mla::LatentAttention;
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::blocks::rope::Layout;
use dsconform_reference::blocks::routing::{Method, Router};
use dsconform_reference::{Attention, FeedForward, ModelSettings};

/// The first stage at which the golden rejects a reference with these changed settings.
fn first_divergence(name: &str, change: impl Fn(&mut ModelSettings)) -> String {
    let golden = Golden::all().unwrap().into_iter().find(|golden| golden.trace.name == name).unwrap();
    let mut model = GoldenModel::new(&golden).unwrap();
    change(&mut model.settings);
    match Outcome::of(&model.findings(0).unwrap()) {
        Outcome::Breached(_, breach) => breach.stage,
        other => panic!("{name}: {other:?}"),
    }
}

fn in_attention(change: fn(&mut LatentAttention)) -> impl Fn(&mut ModelSettings) {
    move |settings| {
        for layer in settings.all_layers_mut() {
            let Attention::Latent(mla) = &mut layer.attention else { unreachable!() };
            change(mla);
        }
    }
}

fn in_router(change: fn(&mut Router)) -> impl Fn(&mut ModelSettings) {
    move |settings| {
        for layer in settings.all_layers_mut() {
            if let FeedForward::Experts(experts) = &mut layer.feed_forward {
                change(&mut experts.router);
            }
        }
    }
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
