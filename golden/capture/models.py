"""The tiny models. Their settings are chosen to expose faults that the published ones hide."""

from dataclasses import replace

from layouts import Config
from recipe import Recipe, Rule
from tiny_model import TinyModel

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
_V2_LITE: Config = _COMMON | {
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

_V2: Config = _V2_LITE | {
    "q_lora_rank": 24,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 4.5,
}

_V3: Config = _V2 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "rope_interleave": True,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

_V3_MANY_EXPERTS: Config = _V3 | {"num_hidden_layers": 2, "moe_intermediate_size": 4, "num_experts_per_tok": 8}

_PUBLISHED_ROTATION: Config = {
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

_V2_SCALED: Config = _V2 | {"num_hidden_layers": 4, "first_k_dense_replace": 2, "routed_scaling_factor": 16.0}

_V4: Config = _COMMON | {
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

# Gaps tell a position from an index. Below 100, a float32 angle is still good to a few millionths.
_NEAR = (0, 1, 2, 3, 5, 8, 13, 21, 22, 34, 47, 55, 56, 57, 70, 89)
_FAR = (0, 1, 2, 1000, 4095, 4096, 4097, 32768, 65537, 100000, 131071, 163837, 163838, 163839)

# Every biased score is negative, so masking a rejected group with 0 changes the choice.
_NEGATIVE_BIAS = Rule("e_score_correction_bias", mean=-1.0, deviation=0.05, float32=True)
# Here bfloat16's spacing is close to the bias's spread, so rounding the bias changes the choice.
_OFFSET_BIAS = replace(_NEGATIVE_BIAS, mean=7.0)


def _recipe(seed: int, *rules: Rule, embedding: float = 1.0) -> Recipe:
    """`rules`, then norm weights away from 1 and matrices that keep activations and attention logits of order 1."""
    usual = Rule("norm.weight", mean=1.0, deviation=0.3), Rule("embed", deviation=embedding), Rule("", gain=1.0)
    return Recipe(seed, rules + usual)


def _residual_of_size(seed: int, size: float) -> Recipe:
    """A recipe in which the embedding and every sublayer add about `size` to the residual stream."""
    return _recipe(seed, Rule("o_proj", gain=size), Rule("down_proj", gain=size), embedding=size)


V2_LITE = TinyModel(
    name="v2-lite",
    description="A model like V2-Lite, with no query rank and greedy softmax routing.",
    areas=("mla", "rope", "routing"),
    config=_V2_LITE,
    recipe=_recipe(1),
    positions=_NEAR,
)

V2 = replace(
    V2_LITE,
    name="v2",
    description="A model like V2, with a query rank and group-limited softmax routing.",
    config=_V2,
    recipe=_recipe(2),
)

V3 = replace(
    V2_LITE,
    name="v3",
    description="A model like V3, with grouped sigmoid routing and a negative correction bias.",
    config=_V3,
    recipe=_recipe(3, _NEGATIVE_BIAS),
)

V3_HALF_SPLIT = TinyModel(
    name="v3-half-split",
    description="A model like V3 whose rotary pairs are half-split instead of interleaved.",
    areas=("mla", "rope"),
    config=_V3 | {"num_hidden_layers": 2, "rope_interleave": False},
    recipe=_recipe(4, _NEGATIVE_BIAS),
    positions=_NEAR,
)

V3_PUBLISHED = TinyModel(
    name="v3-published",
    description="V3's published rotation at positions up to 163839, and its routing over 256 experts in 8 groups.",
    areas=("rope", "routing"),
    config=_V3_MANY_EXPERTS | _PUBLISHED_ROTATION | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4},
    recipe=_recipe(5, _OFFSET_BIAS),
    positions=_FAR,
)

V3_384_EXPERTS = TinyModel(
    name="v3-384-experts",
    description="Kimi-K2's routing over 384 experts in one group, with a correction bias near 7.",
    areas=("routing",),
    config=_V3_MANY_EXPERTS | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
    recipe=_recipe(6, _OFFSET_BIAS),
    positions=_NEAR,
)

V2_OVERFLOW = TinyModel(
    name="v2-overflow",
    description="Two dense and two MoE layers with a routed scale of 16, whose true residual passes float16's 65504.",
    areas=("fp16",),
    config=_V2_SCALED,
    recipe=_residual_of_size(7, 8000.0),
    positions=_NEAR[:12],
)

V2_SMALL = replace(
    V2_OVERFLOW,
    name="v2-small-activations",
    description="Two dense and two MoE layers with a routed scale of 16, and a residual so small that epsilon matters.",
    recipe=_residual_of_size(8, 0.01),
)

V4 = TinyModel(
    name="v4",
    description="A model like V4 with sliding-window layers, one hash router, and Sinkhorn steps that do not converge.",
    areas=("hc",),
    config=_V4,
    recipe=_recipe(
        9,
        Rule("hc_head_scale", mean=1.5, deviation=0.2, float32=True),
        Rule("hc_head_base", deviation=1.0, float32=True),
        Rule("_scale", mean=2.5, deviation=0.4, float32=True),
        Rule("_base", deviation=2.5, float32=True),
        Rule("_fn", gain=1.0, float32=True),
        Rule("attn_sink", deviation=1.0, float32=True),
        Rule("gate.bias", mean=-2.0, deviation=0.2, float32=True),
    ),
    positions=tuple(range(14)),
)
