//! How each engine legitimately differs from the reference. A bug is never a profile.

use dsconform_tensor::DType;

use crate::blocks::overflow::OverflowScaling;
use crate::blocks::routing::Method;
use crate::{Attention, Family, FeedForward, ModelSettings};

/// One engine's conventions.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The name, as in a trace's `engine`.
    pub name: &'static str,
    /// The families whose router works in the model's type. DeepSeek's later code uses float32.
    pub narrow_router: &'static [Family],
    /// The `ε` of the two norms inside MLA, where it ignores the config.
    pub latent_epsilon: Option<f64>,
    /// Whether float16 stores the residual stream divided by the routed scale.
    pub scales_fp16: bool,
    /// Whether groups limit the choice even under `greedy`.
    pub always_groups: bool,
}

/// Hugging Face transformers.
pub const TRANSFORMERS: Profile = Profile {
    name: "transformers",
    narrow_router: &[Family::V4],
    latent_epsilon: Some(1e-6),
    scales_fp16: false,
    always_groups: false,
};

/// vLLM.
pub const VLLM: Profile = Profile {
    name: "vllm",
    narrow_router: &[Family::V1, Family::V2, Family::V3, Family::V32],
    latent_epsilon: None,
    scales_fp16: true,
    always_groups: true,
};

impl Profile {
    /// The profile of `engine`.
    pub fn named(engine: &str) -> Option<&'static Self> {
        [&TRANSFORMERS, &VLLM].into_iter().find(|profile| profile.name.eq_ignore_ascii_case(engine))
    }

    /// The endings of the [`crate::Point::wide`] values that this engine holds in the model's type.
    pub fn narrowed(&self, family: Family) -> Vec<&'static str> {
        let mut endings = vec!["rope.cos", "rope.sin"];
        if self.narrow_router.contains(&family) {
            endings.extend(["router.logits", "router.scores", "router.sum", "router.weights"]);
        }
        endings
    }

    /// The model that this engine computes from `settings` in `dtype`.
    pub fn adapt(&self, settings: &ModelSettings, dtype: DType) -> ModelSettings {
        let mut adapted = settings.clone();
        let mut routed_scale = 1.0;
        for layer in adapted.all_layers_mut() {
            if let (Attention::Latent(mla), Some(epsilon)) = (&mut layer.attention, self.latent_epsilon) {
                mla.epsilon = epsilon;
            }
            if let FeedForward::Experts(experts) = &mut layer.feed_forward {
                routed_scale = experts.router.scale;
                if self.always_groups && experts.router.method == Method::Greedy {
                    experts.router.method = Method::GroupLimitedGreedy;
                }
            }
        }
        if self.scales_fp16 && dtype == DType::F16 && settings.family != Family::V4 {
            adapted.overflow_scaling = OverflowScaling(routed_scale);
        }
        adapted
    }
}
