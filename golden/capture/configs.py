"""The settings of the tiny models, in the hub's spelling. They expose faults that the published ones hide."""

import vocabulary
from layouts import Config

_COMMON: Config = {
    "vocab_size": 48,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "moe_intermediate_size": 12,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "num_nextn_predict_layers": 0,
}

# At a rotary width of 16 and a base of 1000, the ramp runs from pair 1 to pair 4 of 8.
_SHORT_YARN: Config = {
    "type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 16.0,
    "beta_slow": 2.0,
}

# The widths inside MLA all differ, so that a mixed-up one shows.
V2_LITE: Config = _COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "intermediate_size": 56,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
    # transformers fixes the two norms inside MLA at 1e-6, so engines agree only at this value.
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000.0,
    "max_position_embeddings": 2048,
    "rope_scaling": _SHORT_YARN | {"mscale": 1.3, "mscale_all_dim": 0.6},
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    # vLLM applies groups even to greedy routing, and transformers' V2 ignores `norm_topk_prob`.
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.75,
}

V2: Config = V2_LITE | {
    "q_lora_rank": 24,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 4.5,
}

V3: Config = V2 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "rope_interleave": True,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

V3_MANY_EXPERTS: Config = V3 | {"num_hidden_layers": 2, "moe_intermediate_size": 4, "num_experts_per_tok": 8}

PUBLISHED_ROTATION: Config = {
    "qk_rope_head_dim": 64,
    "rope_theta": 10000.0,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

# vLLM's CPU kernels take only some widths, and mistral.rs on a CPU needs values as wide as queries.
HEADS_OF_32: Config = {"num_hidden_layers": 2, "qk_nope_head_dim": 16, "v_head_dim": 32, "moe_intermediate_size": 16}

V3_PUBLISHED_HEADS: Config = (
    V3
    | HEADS_OF_32
    | PUBLISHED_ROTATION
    | {"num_attention_heads": 2, "num_key_value_heads": 2}
    | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
)

V2_SCALED: Config = V2 | {"num_hidden_layers": 4, "first_k_dense_replace": 2, "routed_scaling_factor": 16.0}

V1: Config = _COMMON | {
    "architectures": ["DeepseekForCausalLM"],
    "model_type": "deepseek",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "intermediate_size": 56,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-3,
    "rope_theta": 1000.0,
    "max_position_embeddings": 2048,
    "rope_scaling": None,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "norm_topk_prob": False,
}

# The positions of a short trace pass this original length twice. The ramp is the same as above.
_SHORTER_YARN: Config = V2["rope_scaling"] | {
    "original_max_position_embeddings": 32,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
}

MISTRAL: Config = V2 | {
    "architectures": ["Mistral4ForCausalLM"],
    "model_type": "mistral4",
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "rope_scaling": _SHORTER_YARN,
    "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 32},
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}

# With 12 heads, one score in 4096 is exactly 0, so ties are rare.
V32: Config = V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 2,
    "index_n_heads": 12,
    "index_head_dim": 32,
    "index_topk": 6,
}

GLM: Config = V32 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "indexer_rope_interleave": True,
    "rope_scaling": None,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 4e-3,
}

V4: Config = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 2,
    "num_hash_layers": 1,
    "compress_ratios": [0, 0],
    "sliding_window": 5,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 20,
    "index_n_heads": 4,
    "index_head_dim": 16,
    "index_topk": 2,
    "rope_theta": 1000.0,
    "compress_rope_theta": 4000.0,
    "max_position_embeddings": 2048,
    "rope_scaling": _SHORT_YARN,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    # Large and unequal, so that leaving one out or swapping them shows in float32.
    "rms_norm_eps": 4e-3,
    "hc_eps": 3e-4,
}

# Narrow, since a ratio-128 entry takes a long trace.
V4_COMPRESSED: Config = V4 | {
    "hidden_size": 24,
    "hc_mult": 3,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "head_dim": 16,
    "n_routed_experts": 8,
    "index_n_heads": 12,
    "index_head_dim": 32,
    "index_topk": 4,
}

# vLLM's kernels fix the head widths and the number of chosen experts. Its hash router cannot run on a CPU.
V4_PUBLISHED_HEADS: Config = V4_COMPRESSED | {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128],
    "num_hash_layers": 0,
    "sliding_window": 8,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "n_routed_experts": 12,
    "num_experts_per_tok": 6,
}

# mlx-lm rounds a cache only if its width is a multiple of 32, and llama.cpp takes only four streams.
V41: Config = {key: value for key, value in V4.items() if key != "num_hash_layers"} | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "hidden_size": 24,
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 2,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 28,
    "n_routed_experts": 8,
    "index_n_heads": 12,
    "index_head_dim": 96,
    "index_topk": 4,
}

V41_ENGRAM: Config = V41 | {
    "engram_layer_ids": [1, 4],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 10,
    "engram_vocab_size": 50,
    "engram_num_embeddings": [384, 552],  # The sums of the primes from 53 to 73, and from 79 to 103.
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": vocabulary.CLASSES,
    "vocab_size": vocabulary.SIZE,
    "image_token_id": vocabulary.IMAGE_TOKEN,
    "vision_config": {"num_hidden_layers": 1},
}


def _relative(model_type: str, architecture: str, left_out: tuple[str, ...]) -> Config:
    """V3's settings without those that this model's code fixes, or whose defaults are to be tested."""
    unread = ("scoring_func", "topk_method", "moe_layer_freq", "first_k_dense_replace", "n_group", "topk_group")
    kept = {key: value for key, value in V3.items() if key not in (*unread, "rope_interleave", *left_out)}
    return kept | {"model_type": model_type, "architectures": [architecture], "num_hidden_layers": 2}


GLM_LITE: Config = _relative("glm4_moe_lite", "Glm4MoeLiteForCausalLM", ("norm_topk_prob",)) | {
    "partial_rotary_factor": 1.0,
    "rope_scaling": None,
    "rms_norm_eps": 4e-3,
}

SARVAM: Config = _relative(
    "sarvam_mla", "SarvamMLAForCausalLM", ("norm_topk_prob", "q_lora_rank", "n_routed_experts", "n_shared_experts")
) | {"num_experts": 16, "num_shared_experts": 2, "rope_scaling": V3["rope_scaling"] | {"type": "deepseek_yarn"}}

_EXPERT_KEYS = (*(key for key in V3 if "expert" in key), "moe_intermediate_size", "routed_scaling_factor")
YOUTU: Config = _relative("youtu", "YoutuForCausalLM", (*_EXPERT_KEYS, "norm_topk_prob", "tie_word_embeddings"))
