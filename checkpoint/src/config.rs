//! From a `config.json` in the model hub's spelling to the reference's settings.

use dsconform_reference::blocks::compressed_attention::CompressedAttention;
use dsconform_reference::blocks::hyper::HyperConnections;
use dsconform_reference::blocks::indexer::Indexer;
use dsconform_reference::blocks::mha::MultiHeadAttention;
use dsconform_reference::blocks::mla::{Form, LatentAttention, QueryGrowth, Sparsity};
use dsconform_reference::blocks::moe::Experts;
use dsconform_reference::blocks::overflow::OverflowScaling;
use dsconform_reference::blocks::rope::{Layout, Rotary, Yarn};
use dsconform_reference::blocks::routing::{Method, Router, Scoring};
use dsconform_reference::{Attention, Family, FeedForward, LayerSettings, ModelSettings};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// What is wrong with a config.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

type Result<T> = std::result::Result<T, ConfigError>;

/// The settings that the text of a `config.json` describes.
pub fn parse_config(text: &str) -> Result<ModelSettings> {
    let json = serde_json::from_str(text).map_err(|error| ConfigError(format!("not JSON: {error}")))?;
    let family = match Keys(&json).need::<String>("model_type")?.as_str() {
        "deepseek" => Family::V1,
        "deepseek_v2" => Family::V2,
        "deepseek_v3" | "kimi_k2" | "mistral4" => Family::V3,
        "deepseek_v32" | "glm_moe_dsa" => Family::V32,
        "deepseek_v4" => Family::V4,
        other => return Err(ConfigError(format!("`{other}` is not a DeepSeek-family model type"))),
    };
    Config { keys: Keys(&json), family }.model()
}

/// A JSON object in which null counts as absent.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Value);

impl Keys<'_> {
    fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0[key].clone()).map_err(|error| ConfigError(format!("`{key}`: {error}")))
    }

    fn need<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| ConfigError(format!("`{key}` is missing")))
    }

    fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    fn section(self, key: &str) -> Option<Self> {
        self.0.get(key).filter(|section| section.is_object()).map(Self)
    }
}

struct Config<'a> {
    keys: Keys<'a>,
    family: Family,
}

impl Config<'_> {
    fn model(&self) -> Result<ModelSettings> {
        let main: usize = self.keys.need("num_hidden_layers")?;
        let all = main + self.keys.or("num_nextn_predict_layers", 0)?;
        let layer =
            |index| Ok(LayerSettings { attention: self.attention(index)?, feed_forward: self.ffn(index)? });
        Ok(ModelSettings {
            family: self.family,
            vocabulary: self.keys.need("vocab_size")?,
            hidden: self.keys.need("hidden_size")?,
            epsilon: self.epsilon()?,
            tied_embeddings: self.keys.or("tie_word_embeddings", false)?,
            layers: (0..main).map(layer).collect::<Result<_>>()?,
            prediction_layers: (main..all).map(layer).collect::<Result<_>>()?,
            hyper_connections: (self.family == Family::V4).then(|| self.hyper_connections()).transpose()?,
            overflow_scaling: OverflowScaling::NONE,
        })
    }

    fn epsilon(&self) -> Result<f64> {
        self.keys.or("rms_norm_eps", 1e-6)
    }

    fn hyper_connections(&self) -> Result<HyperConnections> {
        Ok(HyperConnections {
            streams: self.keys.need("hc_mult")?,
            norm_epsilon: self.epsilon()?,
            epsilon: self.keys.or("hc_eps", 1e-6)?,
            iterations: self.keys.need("hc_sinkhorn_iters")?,
        })
    }

    fn attention(&self, layer: usize) -> Result<Attention> {
        Ok(match self.family {
            Family::V1 => Attention::MultiHead(self.multi_head()?),
            Family::V4 => Attention::Compressed(self.compressed(layer)?),
            _ => Attention::Latent(self.latent()?),
        })
    }

    fn multi_head(&self) -> Result<MultiHeadAttention> {
        let heads: usize = self.keys.need("num_attention_heads")?;
        let head_width = self.keys.need::<usize>("hidden_size")? / heads.max(1);
        Ok(MultiHeadAttention {
            heads,
            key_heads: self.keys.or("num_key_value_heads", heads)?,
            head_width,
            rotary: self.rotary(head_width, Layout::HalfSplit)?,
            biased: self.keys.or("attention_bias", false)?,
        })
    }

    fn latent(&self) -> Result<LatentAttention> {
        let keys = self.keys;
        let growth = |section: Keys| {
            Ok(QueryGrowth {
                beta: section.need("beta")?,
                length: section.need("original_max_position_embeddings")?,
            })
        };
        Ok(LatentAttention {
            heads: keys.need("num_attention_heads")?,
            query_rank: keys.get("q_lora_rank")?.filter(|&rank| rank > 0),
            latent_width: keys.need("kv_lora_rank")?,
            plain_width: keys.need("qk_nope_head_dim")?,
            value_width: keys.need("v_head_dim")?,
            rotary: self.rotary(keys.need("qk_rope_head_dim")?, self.layout("rope_interleave", true)?)?,
            epsilon: self.epsilon()?,
            biased: keys.or("attention_bias", false)?,
            query_growth: keys.section("llama_4_scaling").map(growth).transpose()?,
            sparsity: match self.family {
                Family::V32 => {
                    Sparsity::Indexed(self.indexer(self.layout("indexer_rope_interleave", false)?)?)
                }
                _ => Sparsity::Dense,
            },
            cache_quantizer: None,
            form: Form::Expanded,
        })
    }

    fn compressed(&self, layer: usize) -> Result<CompressedAttention> {
        let keys = self.keys;
        let ratios: Vec<usize> = keys.need("compress_ratios")?;
        let ratio = *ratios
            .get(layer)
            .ok_or_else(|| ConfigError(format!("`compress_ratios` lacks layer {layer}")))?;
        let mut rotary = self.rotary(keys.need("qk_rope_head_dim")?, Layout::Interleaved)?;
        if ratio > 0 {
            rotary.theta = keys.need("compress_rope_theta")?;
        }
        // Compressed layers take YaRN's frequencies and nothing else; the others do not take it at all.
        rotary.yarn = rotary.yarn.filter(|_| ratio > 0).map(|yarn| Yarn {
            amplitude: Some(1.0),
            scales_softmax: false,
            ..yarn
        });
        Ok(CompressedAttention {
            heads: keys.need("num_attention_heads")?,
            head_width: keys.need("head_dim")?,
            query_rank: keys.need("q_lora_rank")?,
            window: keys.need("sliding_window")?,
            ratio,
            rotary,
            output_groups: keys.need("o_groups")?,
            output_rank: keys.need("o_lora_rank")?,
            epsilon: self.epsilon()?,
            indexer: (ratio == 4).then(|| self.indexer(Layout::Interleaved)).transpose()?,
            cache_quantizer: None,
        })
    }

    fn indexer(&self, layout: Layout) -> Result<Indexer> {
        Ok(Indexer {
            heads: self.keys.need("index_n_heads")?,
            width: self.keys.need("index_head_dim")?,
            top_k: self.keys.need("index_topk")?,
            layout,
            hadamard: false,
            quantizer: None,
        })
    }

    fn layout(&self, key: &str, default: bool) -> Result<Layout> {
        Ok(if self.keys.or(key, default)? { Layout::Interleaved } else { Layout::HalfSplit })
    }

    fn rotary(&self, width: usize, layout: Layout) -> Result<Rotary> {
        let yarn = |section: Keys| match section.need::<String>("type")?.as_str() {
            "yarn" => Ok(Yarn {
                factor: section.need("factor")?,
                original_length: section.need("original_max_position_embeddings")?,
                beta_fast: section.or("beta_fast", 32.0)?,
                beta_slow: section.or("beta_slow", 1.0)?,
                mscale: section.or("mscale", 1.0)?,
                mscale_all_dim: section.or("mscale_all_dim", 0.0)?,
                amplitude: section.get("attention_factor")?,
                scales_softmax: section.or("apply_yarn_scaling", true)?,
            }),
            other => Err(ConfigError(format!("rotary scaling of type `{other}` is not supported"))),
        };
        let yarn = self.keys.section("rope_scaling").map(yarn).transpose()?;
        Ok(Rotary { width, theta: self.keys.need("rope_theta")?, layout, yarn })
    }

    fn ffn(&self, layer: usize) -> Result<FeedForward> {
        let keys = self.keys;
        let is_sparse = layer >= keys.or("first_k_dense_replace", 0)?
            && layer.is_multiple_of(keys.or("moe_layer_freq", 1)?);
        let Some(routed) = keys.get("n_routed_experts")?.filter(|_| is_sparse) else {
            return Ok(FeedForward::Dense { width: keys.need("intermediate_size")? });
        };
        let router = self.router()?;
        Ok(FeedForward::Experts(Experts {
            routed,
            shared: keys.or("n_shared_experts", 0)?,
            width: keys.need("moe_intermediate_size")?,
            biased: router.method == Method::NoauxTc,
            router,
            hashed: layer < keys.or("num_hash_layers", 0)?,
            limit: keys.get("swiglu_limit")?.filter(|&limit| limit > 0.0),
        }))
    }

    fn router(&self) -> Result<Router> {
        let keys = self.keys;
        let (scoring, method) = if self.family < Family::V3 {
            (Scoring::Softmax, Method::Greedy)
        } else {
            (Scoring::Sigmoid, Method::NoauxTc)
        };
        Ok(Router {
            scoring: keys.or("scoring_func", scoring)?,
            method: keys.or("topk_method", method)?,
            groups: keys.or("n_group", 1)?,
            kept_groups: keys.or("topk_group", 1)?,
            top_k: keys.need("num_experts_per_tok")?,
            normalize: keys.need("norm_topk_prob")?,
            scale: keys.or("routed_scaling_factor", 1.0)?,
        })
    }
}
