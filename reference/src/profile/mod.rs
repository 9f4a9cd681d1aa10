//! How each engine legitimately differs from the reference. A bug is never a profile.

mod engines;

use dsconform_tensor::{DType, Quantizer, ScaleRule};

pub use engines::*;

use crate::blocks::indexer::Indexer;
use crate::blocks::overflow::OverflowScaling;
use crate::blocks::routing::{Method, Router, Scoring};
use crate::{Attention, Family, FeedForward, KvCache, ModelSettings};

/// One engine's conventions.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The name, which [`Self::named`] accepts.
    pub name: &'static str,
    /// Whether goldens confirm this profile. Otherwise it comes from reading the engine's source.
    pub was_run: bool,
    /// The families whose router works in the model's type. DeepSeek's later code uses float32.
    pub narrow_router: &'static [Family],
    /// Other [`crate::Point::wide`] values that it holds in the model's type, by the endings of their names.
    pub narrow_values: &'static [&'static str],
    /// The `ε` of the two norms inside MLA, where it ignores the config.
    pub latent_epsilon: Option<f64>,
    /// Whether float16 stores the residual stream divided by the routed scale.
    pub scales_fp16: bool,
    /// Whether expert groups limit the selection even under `greedy`.
    pub always_groups: bool,
    /// The families in which scores other than a softmax are normalised, whatever `norm_topk_prob` says.
    pub always_normalizes: &'static [Family],
    /// The families in which routing weights are either normalised or scaled, never both.
    pub normalizes_or_scales: &'static [Family],
    /// Whether its MTP modules take the embedding at position 0 as zero, if that is the same in every family.
    pub blanks_first_embedding: Option<bool>,
    /// What it quantises in a family with [`KvCache::QuantizedLatents`].
    pub latents: Quantization,
    /// What it quantises in a family with [`KvCache::QuantizedEntries`].
    pub entries: Quantization,
    /// What it quantises in a family with [`KvCache::RoundedEntries`].
    pub rounded: Quantization,
    /// Whether YaRN's amplitude is `G(1)` unless both mscale keys are given and neither is 0.
    pub needs_both_mscales: bool,
    /// Whether `attention_factor = 1` also takes `G²` out of the softmax scale.
    pub unit_factor_unscales: bool,
    /// Whether it computes in float32, but rounds each GEMM's input to a type that suits the weight's, and attention's
    /// operands to that of the KV cache.
    pub runs_on_ggml: bool,
    /// The `cache_dtype` of a trace that states none.
    pub usual_cache: Option<&'static str>,
    /// The values that it uses for keys that a config lacks. The first entry that applies is used.
    pub defaults: &'static [Defaults],
}

/// The activations that an engine quantises without being asked to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    /// Whether the indexer's queries and keys pass through the Hadamard transform.
    pub hadamard: bool,
    /// How they are quantised.
    pub indexer: Option<Quantizer>,
    /// How the KV cache is quantised. Before V4.1, that leaves out the RoPE channels.
    pub cache: Option<Quantizer>,
    /// How V4.1's compressed KV entries are.
    pub shared_entries: Option<Quantizer>,
}

/// Config keys in the hub's spelling, each with its value as JSON. YaRN's keys start with `rope.`.
#[derive(Clone, Debug)]
pub struct Defaults {
    /// The families that they apply to.
    pub families: &'static [Family],
    /// The keys and values.
    pub keys: &'static [(&'static str, &'static str)],
}

impl Profile {
    /// The JSON value that this engine takes for a missing config key.
    pub fn default_for(&self, family: Family, key: &str) -> Option<&'static str> {
        let applicable = self.defaults.iter().filter(|defaults| defaults.families.contains(&family));
        applicable.flat_map(|defaults| defaults.keys).find(|(name, _)| *name == key).map(|&(_, value)| value)
    }

    /// The endings of the [`crate::Point::wide`] values that this engine holds in the model's type.
    pub fn narrowed(&self, family: Family) -> Vec<&'static str> {
        let mut endings = self.narrow_values.to_vec();
        if self.narrow_router.contains(&family) {
            endings.extend(["router.logits", "router.scores", "router.sum", "router.weights"]);
        }
        endings
    }

    /// The activations of a model of `family` that this engine quantises.
    pub fn quantization(&self, family: Family) -> Quantization {
        match family.cache {
            KvCache::Unquantized => Quantization::NONE,
            KvCache::QuantizedLatents => self.latents,
            KvCache::QuantizedEntries => self.entries,
            KvCache::RoundedEntries => self.rounded,
        }
    }

    /// The model that this engine computes from `settings` in `dtype`.
    pub fn adapt(&self, settings: &ModelSettings, dtype: DType) -> ModelSettings {
        let mut adapted = settings.clone();
        adapted.blanks_first_embedding =
            self.blanks_first_embedding.unwrap_or(settings.blanks_first_embedding);
        let mut routed_scale = 1.0;
        for layer in adapted.all_layers_mut() {
            if let (Attention::Latent(mla), Some(epsilon)) = (&mut layer.attention, self.latent_epsilon) {
                mla.epsilon = epsilon;
            }
            if let FeedForward::Experts(experts) = &mut layer.feed_forward {
                routed_scale = experts.router.scale;
                self.adapt_router(&mut experts.router, settings.family);
            }
        }
        self.quantization(settings.family).apply(&mut adapted);
        if self.scales_fp16 && dtype == DType::F16 && settings.hyper_connections.is_none() {
            adapted.overflow_scaling = OverflowScaling(routed_scale);
        }
        adapted
    }

    fn adapt_router(&self, router: &mut Router, family: Family) {
        if self.always_groups && router.method == Method::Greedy {
            router.method = Method::GroupLimitedGreedy;
        }
        router.normalize |= self.always_normalizes.contains(&family) && router.scoring != Scoring::Softmax;
        if self.normalizes_or_scales.contains(&family) {
            router.normalize &= router.top_k > 1;
            if router.normalize {
                router.scale = 1.0;
            }
        }
    }
}

impl Quantization {
    /// Nothing is quantised.
    pub const NONE: Self = Self { hadamard: false, indexer: None, cache: None, shared_entries: None };
    /// The rounding that V4.1 was trained with.
    pub const V41: Self = Self {
        hadamard: false,
        indexer: Some(Quantizer::fp4()),
        cache: Some(Quantizer::fp8(32, ScaleRule::PowerOfTwo)),
        shared_entries: Some(Quantizer::fp4_by_16()),
    };

    /// Makes every layer of `settings` quantise in this way, and in no other.
    pub fn apply(&self, settings: &mut ModelSettings) {
        let encode = |indexer: &mut Indexer| {
            (indexer.hadamard, indexer.quantizer) =
                (self.hadamard && indexer.width.is_power_of_two(), self.indexer);
        };
        for layer in settings.all_layers_mut() {
            layer.attention.indexer_mut().map(encode);
            match &mut layer.attention {
                Attention::MultiHead(_) => {}
                Attention::Latent(attention) => attention.cache_quantizer = self.cache,
                Attention::Compressed(attention) => {
                    attention.cache_quantizer = self.cache;
                    attention.sharing.iter_mut().for_each(|sharing| sharing.quantizer = self.shared_entries);
                }
            }
        }
    }
}
