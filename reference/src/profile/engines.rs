//! The profile of each engine.

use dsconform_tensor::{Quantizer, ScaleRule};

use super::{Defaults, Profile, Quantization};
use crate::Family;

/// Every profile.
pub const PROFILES: [&Profile; 14] = [
    &DEEPSEEK,
    &DEEPSEEK_HF,
    &TRANSFORMERS,
    &VLLM_0_9,
    &VLLM_0_15,
    &VLLM,
    &VLLM_DSA,
    &SGLANG,
    &MISTRAL_RS,
    &MLX,
    &LLAMA_CPP,
    &XLLM,
    &VLLM_MLU,
    &GENERIC,
];

const ALL: &[Family] = &[Family::V1, Family::V2, Family::V3, Family::V32, Family::V4, Family::V41];
const UP_TO_V4: &[Family] = &[Family::V1, Family::V2, Family::V3, Family::V32, Family::V4];
const LATENT: &[Family] = &[Family::V2, Family::V3, Family::V32];

const FP8_BY_128: Option<Quantizer> = Some(Quantizer::fp8(128, ScaleRule::PowerOfTwo));
const FP8_BY_64: Option<Quantizer> = Some(Quantizer::fp8(64, ScaleRule::PowerOfTwo));
const HADAMARD_ONLY: Quantization = Quantization { hadamard: true, ..Quantization::NONE };

/// An engine that computes the reference's equations, with its RoPE cos/sin tables in the model's type.
const PLAIN: Profile = Profile {
    name: "",
    was_run: false,
    narrow_router: &[],
    narrow_values: &["rope.cos", "rope.sin"],
    latent_epsilon: None,
    scales_fp16: false,
    always_groups: false,
    always_normalizes: &[],
    normalizes_or_scales: &[],
    blanks_first_embedding: None,
    latents: Quantization::NONE,
    entries: Quantization::NONE,
    rounded: Quantization::V41,
    needs_both_mscales: false,
    unit_factor_unscales: false,
    runs_on_ggml: false,
    usual_cache: None,
    defaults: &[],
};

/// DeepSeek's code and xLLM turn an incomplete config into V2-Lite.
const V2_LITE: Defaults = Defaults {
    families: LATENT,
    keys: &[
        ("vocab_size", "102400"),
        ("hidden_size", "2048"),
        ("intermediate_size", "10944"),
        ("moe_intermediate_size", "1408"),
        ("num_hidden_layers", "27"),
        ("first_k_dense_replace", "1"),
        ("num_attention_heads", "16"),
        ("n_routed_experts", "64"),
        ("n_shared_experts", "2"),
        ("num_experts_per_tok", "6"),
        ("routed_scaling_factor", "1"),
        ("q_lora_rank", "0"),
    ],
};

const PUBLISHED_HEADS: Defaults = Defaults {
    families: LATENT,
    keys: &[
        ("kv_lora_rank", "512"),
        ("qk_nope_head_dim", "128"),
        ("qk_rope_head_dim", "64"),
        ("v_head_dim", "128"),
    ],
};

/// The `inference/` code that DeepSeek publishes with V3, V3.2, V4 and V4.1. The profile comes from reading it.
pub const DEEPSEEK: Profile = Profile {
    name: "deepseek",
    narrow_router: &[Family::V2, Family::V3],
    narrow_values: &["head_norm.squares", "head_norm.norm_factor"],
    always_groups: true,
    always_normalizes: UP_TO_V4,
    latents: Quantization { hadamard: true, indexer: FP8_BY_128, cache: FP8_BY_128, shared_entries: None },
    entries: Quantization {
        hadamard: true,
        indexer: Some(Quantizer::fp4()),
        cache: FP8_BY_64,
        shared_entries: None,
    },
    defaults: &[V2_LITE, PUBLISHED_HEADS, Defaults { families: LATENT, keys: &[("mscale", "1")] }],
    ..PLAIN
};

/// The `modeling_deepseek.py` that DeepSeek ships with V1, V2 and V3. The profile comes from reading it.
pub const DEEPSEEK_HF: Profile = Profile {
    name: "deepseek-hf",
    narrow_router: &[Family::V1],
    latent_epsilon: Some(1e-6),
    normalizes_or_scales: &[Family::V1, Family::V2],
    ..PLAIN
};

/// Hugging Face transformers.
pub const TRANSFORMERS: Profile = Profile {
    name: "transformers",
    was_run: true,
    narrow_router: &[Family::V4],
    latent_epsilon: Some(1e-6),
    always_normalizes: &[Family::V4],
    blanks_first_embedding: Some(false),
    needs_both_mscales: true,
    defaults: &[
        PUBLISHED_HEADS,
        Defaults { families: LATENT, keys: &[("q_lora_rank", "1536")] },
        Defaults {
            families: &[Family::V2],
            keys: &[("n_routed_experts", "64"), ("n_shared_experts", "2"), ("moe_intermediate_size", "1407")],
        },
        Defaults {
            families: &[Family::V3, Family::V32],
            keys: &[
                ("first_k_dense_replace", "3"),
                ("routed_scaling_factor", "2.5"),
                ("n_group", "8"),
                ("topk_group", "4"),
                ("num_experts_per_tok", "8"),
            ],
        },
        Defaults {
            families: &[Family::V3, Family::V32, Family::V4],
            keys: &[
                ("n_routed_experts", "256"),
                ("n_shared_experts", "1"),
                ("moe_intermediate_size", "2048"),
            ],
        },
        Defaults {
            families: &[Family::V4],
            keys: &[
                ("routed_scaling_factor", "1.5"),
                ("num_experts_per_tok", "6"),
                ("num_hash_layers", "3"),
                ("swiglu_limit", "10"),
                ("sliding_window", "128"),
                ("compress_rope_theta", "160000"),
                ("hc_mult", "4"),
                ("hc_sinkhorn_iters", "20"),
            ],
        },
    ],
    ..PLAIN
};

/// vLLM before 0.15, which holds the correction bias in the model's type.
pub const VLLM_0_9: Profile = Profile {
    name: "vllm-0.9",
    narrow_values: &["rope.cos", "rope.sin", "router.bias", "router.ranking", "router.group_worth"],
    ..VLLM_0_15
};

/// vLLM from 0.15 on.
pub const VLLM_0_15: Profile = Profile {
    name: "vllm-0.15",
    was_run: true,
    narrow_router: &[Family::V1, Family::V2, Family::V3, Family::V32],
    scales_fp16: true,
    blanks_first_embedding: Some(true),
    always_groups: true,
    latents: Quantization { hadamard: false, indexer: FP8_BY_128, ..Quantization::NONE },
    entries: Quantization { hadamard: false, indexer: FP8_BY_128, cache: FP8_BY_64, shared_entries: None },
    defaults: &[Defaults { families: ALL, keys: &[("q_lora_rank", "0"), ("routed_scaling_factor", "1")] }],
    ..PLAIN
};

/// vLLM from 0.35 on.
pub const VLLM: Profile = Profile { name: "vllm", unit_factor_unscales: true, ..VLLM_0_15 };

/// The model that serves V3.2 and GLM-5 in vLLM on a GPU. The profile comes from reading its source.
pub const VLLM_DSA: Profile = Profile { name: "vllm-dsa", was_run: false, scales_fp16: false, ..VLLM };

/// SGLang. What it quantises comes from reading its source, and it may round wherever an unknown engine may.
pub const SGLANG: Profile = Profile {
    name: "sglang",
    latents: Quantization { hadamard: true, indexer: FP8_BY_128, ..Quantization::NONE },
    ..GENERIC
};

/// mistral.rs.
pub const MISTRAL_RS: Profile = Profile {
    name: "mistralrs",
    was_run: true,
    always_normalizes: &[Family::V3],
    normalizes_or_scales: &[Family::V2],
    defaults: &[Defaults {
        families: &[Family::V2],
        keys: &[("n_routed_experts", "null"), ("n_shared_experts", "null"), ("norm_topk_prob", "false")],
    }],
    ..PLAIN
};

/// mlx-lm. Only its V4.1 was run, so it may round wherever an unknown engine may, but for V4.1's router.
pub const MLX: Profile = Profile { name: "mlx", was_run: true, narrow_router: UP_TO_V4, ..GENERIC };

/// llama.cpp. It leaves out the rounding of V4.1's caches.
pub const LLAMA_CPP: Profile = Profile {
    name: "llama.cpp",
    was_run: true,
    rounded: Quantization::NONE,
    runs_on_ggml: true,
    usual_cache: Some("float16"),
    ..PLAIN
};

/// xLLM on Cambricon's MLUs. The profile comes from reading its source.
pub const XLLM: Profile = Profile {
    name: "xllm",
    narrow_router: ALL,
    narrow_values: VLLM_0_9.narrow_values,
    latents: HADAMARD_ONLY,
    entries: HADAMARD_ONLY,
    defaults: &[
        Defaults { families: &[Family::V2], ..V2_LITE },
        PUBLISHED_HEADS,
        Defaults { families: &[Family::V2], keys: &[("num_nextn_predict_layers", "1")] },
        Defaults {
            families: LATENT,
            keys: &[("rope.mscale", "0"), ("rope.beta_fast", "0"), ("rope.beta_slow", "0")],
        },
    ],
    ..PLAIN
};

/// Cambricon's vLLM-MLU, for V4. The profile comes from reading its source.
pub const VLLM_MLU: Profile = Profile { name: "vllm-mlu", entries: HADAMARD_ONLY, ..PLAIN };

/// An unknown engine, which may round to the model's type any value that some correct engine does.
///
/// It may not round the correction bias, since that changes the selected experts, and it quantises only what
/// is part of the model.
pub const GENERIC: Profile = Profile {
    name: "generic",
    narrow_router: ALL,
    narrow_values: &[
        "rope.cos",
        "rope.sin",
        "head_norm.squares",
        "head_norm.norm_factor",
        "attn_hc.post",
        "attn_hc.comb",
        "ffn_hc.post",
        "ffn_hc.comb",
        "compressor.wkv",
        "compressor.wgate",
        "compressor.logits",
        "compressor.softmax.probabilities",
        "compressor.weighted",
        "compressor.pooled",
    ],
    ..PLAIN
};

/// The reference itself, as `record` runs it. It quantises nothing, so that its traces set the tightest budgets.
pub const UNROUNDED: Profile = Profile { rounded: Quantization::NONE, ..GENERIC };

impl Profile {
    /// The profile of an engine in any common spelling, with or without a version: `HF`, `mistral.rs`, `vllm==0.9.0`.
    pub fn named(engine: &str) -> Option<&'static Self> {
        let (name, version) =
            engine.split_at(engine.find(|c: char| c.is_ascii_digit()).unwrap_or(engine.len()));
        let letters = String::from_iter(name.chars().filter(char::is_ascii_alphabetic)).to_ascii_lowercase();
        Some(match letters.strip_suffix('v').unwrap_or(&letters) {
            "deepseek" | "native" | "deepseeknative" | "deepseekinference" => &DEEPSEEK,
            "deepseekhf" | "dshf" | "remotecode" => &DEEPSEEK_HF,
            "transformers" | "hf" | "huggingface" | "hftransformers" | "huggingfacetransformers" => {
                &TRANSFORMERS
            }
            "vllm" => match release(version) {
                Some(release) if release < (0, 15) => &VLLM_0_9,
                Some(release) if release < (0, 35) => &VLLM_0_15,
                _ => &VLLM,
            },
            "vllmdsa" => &VLLM_DSA,
            "sglang" => &SGLANG,
            "mistralrs" => &MISTRAL_RS,
            "mlx" | "mlxlm" => &MLX,
            "llamacpp" | "llamacpppython" => &LLAMA_CPP,
            "xllm" => &XLLM,
            "vllmmlu" => &VLLM_MLU,
            "generic" => &GENERIC,
            _ => return None,
        })
    }

    /// The profile of one version of an engine. An empty or unreadable version means the newest.
    pub fn of(engine: &str, version: &str) -> Option<&'static Self> {
        let number = version.trim_start_matches(|c: char| !c.is_ascii_digit());
        Self::named(&format!("{engine} {number}"))
    }
}

/// The first two numbers of a version such as `0.9.0+cpu`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
