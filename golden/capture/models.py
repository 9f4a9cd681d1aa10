"""The tiny models: settings, a recipe for the weights, and the positions of the tokens."""

from dataclasses import replace
from typing import Any

import configs
import vocabulary
from recipe import Recipe, Rule
from tiny_model import TinyModel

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
    areas=("mla", "rope", "routing", "moe"),
    config=configs.V2_LITE,
    recipe=_recipe(1),
    positions=_NEAR,
)

V2 = replace(
    V2_LITE,
    name="v2",
    description="A model like V2, with a query rank and group-limited softmax routing.",
    config=configs.V2,
    recipe=_recipe(2),
)

V3 = replace(
    V2_LITE,
    name="v3",
    description="A model like V3, with grouped sigmoid routing and a negative correction bias.",
    config=configs.V3,
    recipe=_recipe(3, _NEGATIVE_BIAS),
)

V3_HALF_SPLIT = TinyModel(
    name="v3-half-split",
    description="A model like V3 whose rotary pairs are half-split instead of interleaved.",
    areas=("mla", "rope"),
    config=configs.V3 | {"num_hidden_layers": 2, "rope_interleave": False},
    recipe=_recipe(4, _NEGATIVE_BIAS),
    positions=_NEAR,
)

V3_PUBLISHED = TinyModel(
    name="v3-published",
    description="V3's published rotation at positions up to 163839, and its routing over 256 experts in 8 groups.",
    areas=("rope", "routing"),
    config=configs.V3_MANY_EXPERTS
    | configs.PUBLISHED_ROTATION
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4},
    recipe=_recipe(5, _OFFSET_BIAS),
    positions=_FAR,
)

V3_384_EXPERTS = TinyModel(
    name="v3-384-experts",
    description="Kimi-K2's routing over 384 experts in one group, with a correction bias near 7.",
    areas=("routing",),
    config=configs.V3_MANY_EXPERTS
    | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
    recipe=_recipe(6, _OFFSET_BIAS),
    positions=_NEAR,
)

V2_OVERFLOW = TinyModel(
    name="v2-overflow",
    description="Two dense and two MoE layers with a routed scale of 16, whose true residual passes float16's 65504.",
    areas=("fp16",),
    config=configs.V2_SCALED,
    recipe=_residual_of_size(7, 8000.0),
    positions=_NEAR[:12],
)

V2_SMALL = replace(
    V2_OVERFLOW,
    name="v2-small-activations",
    description="Two dense and two MoE layers with a routed scale of 16, and a residual so small that epsilon matters.",
    recipe=_residual_of_size(8, 0.01),
)

V2_UNSHARED = TinyModel(
    name="v2-unshared",
    description="A dense and an MoE layer with a routed scale of 4.5 and no shared experts.",
    areas=("fp16",),
    config=configs.V2 | {"num_hidden_layers": 2, "n_shared_experts": None},
    recipe=_recipe(10),
    positions=_NEAR[:12],
)

V2_LITE_SERVED = TinyModel(
    name="v2-lite-served",
    description="A model like V2-Lite with heads of 32 channels and no gaps in its positions, as a server needs.",
    areas=("mla", "rope", "routing", "moe"),
    config=configs.V2_LITE | configs.HEADS_OF_32,
    recipe=_recipe(20),
    positions=tuple(range(19)),  # The decode steps open a second page of 16.
    left_out=("*.attn.heads",),
)

V2_NORMALIZED = replace(
    V2_LITE_SERVED,
    name="v2-normalized",
    description="A model like V2-Lite with both norm_topk_prob and a routed scale, which engines combine differently.",
    areas=("routing",),
    config=V2_LITE_SERVED.config | {"norm_topk_prob": True},
    recipe=_recipe(27),
)

V2_TIED = replace(
    V2_LITE_SERVED,
    name="v2-tied",
    description="A model like V2 with greedy routing, tied embeddings and biases in attention.",
    areas=("mla",),
    config=V2_LITE_SERVED.config | {"q_lora_rank": 24, "tie_word_embeddings": True, "attention_bias": True},
    recipe=_recipe(28, Rule(".bias", deviation=0.5), embedding=0.2),
)

V2_SERVED = replace(
    V2_LITE_SERVED,
    name="v2-served",
    description="A model like V2 with heads of 32 channels and no gaps in its positions, as a server needs.",
    config=configs.V2 | configs.HEADS_OF_32,
    recipe=_recipe(21),
)

V3_SERVED = replace(
    V2_LITE_SERVED,
    name="v3-served",
    description="A model like V3 with heads of 32 channels and no gaps in its positions, as a server needs.",
    config=configs.V3 | configs.HEADS_OF_32,
    recipe=_recipe(22, replace(_NEGATIVE_BIAS, mean=1.0)),
)

V3_ABSORBED = replace(
    V3_SERVED,
    name="v3-absorbed",
    description="V3's published head widths with a plain softmax scale, and decode steps over the latent cache.",
    config=configs.V3_PUBLISHED_HEADS
    | {"rope_scaling": configs.V3["rope_scaling"] | {"mscale": 1.0, "mscale_all_dim": 0.0}},
    recipe=_recipe(23, _NEGATIVE_BIAS),
    left_out=("*.attn.latent", "*.attn.heads"),
)

V3_YARN_PREFILL = TinyModel(
    name="v3-yarn-prefill",
    description="V3's published head widths and rotation, in one prefill.",
    areas=("mla",),
    config=configs.V3_PUBLISHED_HEADS,
    recipe=_recipe(24, _NEGATIVE_BIAS),
    positions=tuple(range(8)),
    decode_steps=0,
    left_out=("*.attn.latent",),
)

V3_PLAIN_PREFILL = replace(
    V3_YARN_PREFILL,
    name="v3-plain-prefill",
    description="V3's published head widths without YaRN, in one prefill.",
    config=configs.V3_PUBLISHED_HEADS | {"rope_scaling": None},
)

V3_TIED = TinyModel(
    name="v3-tied",
    description="A model like V3 with tied embeddings, biases in attention and no shared experts.",
    areas=("mla", "moe"),
    config=configs.V3
    | {"num_hidden_layers": 2, "tie_word_embeddings": True, "attention_bias": True, "n_shared_experts": 0},
    recipe=_recipe(11, _NEGATIVE_BIAS, Rule(".bias", deviation=0.5)),
    positions=_NEAR,
)

MISTRAL = TinyModel(
    name="mistral",
    description="A model like Mistral's, with normalised softmax routing and llama-4 scaling past its length.",
    areas=("mla", "rope", "routing"),
    config=configs.MISTRAL,
    recipe=_recipe(12),
    positions=_NEAR,
)

V3_LLAMA_SCALING = TinyModel(
    name="v3-llama-scaling",
    description="A model like V3 with llama-4 scaling, and YaRN's factor left out of the softmax scale.",
    areas=("mla", "rope"),
    config=configs.V3
    | {
        "num_hidden_layers": 2,
        "rope_scaling": configs.V3["rope_scaling"] | {"apply_yarn_scaling": False},
        "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 21},
    },
    recipe=_recipe(13, _NEGATIVE_BIAS),
    positions=_NEAR[:12],
)

V3_MTP = TinyModel(
    name="v3-mtp",
    description="A model like V3 with one module for multi-token prediction.",
    areas=("mtp",),
    config=configs.V3 | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1},
    recipe=_recipe(14, _NEGATIVE_BIAS),
    positions=tuple(range(12)),
)

V3_DRAFTS = replace(
    V3_MTP,
    name="v3-drafts",
    description="A model like V3 with two modules for multi-token prediction, and a draft step through each.",
    config=V3_MTP.config | {"num_nextn_predict_layers": 2},
    recipe=_recipe(32, _NEGATIVE_BIAS),
)

GLM_LITE = TinyModel(
    name="glm-lite",
    description="A model like GLM-4.7-Flash, whose config leaves its routing and its dense layer to the defaults.",
    areas=("mla", "routing", "moe"),
    config=configs.GLM_LITE,
    recipe=_recipe(33, _NEGATIVE_BIAS, Rule("_a_proj", gain=0.25)),
    positions=_NEAR[6:],
)

SARVAM = replace(
    GLM_LITE,
    name="sarvam",
    description="A model like Sarvam 105B, with its own names for the experts' keys and for YaRN, and no query rank.",
    config=configs.SARVAM,
    recipe=_recipe(34, _NEGATIVE_BIAS),
)

YOUTU = replace(
    GLM_LITE,
    name="youtu",
    description="A model like Youtu, with dense layers only and embeddings that are tied by default.",
    areas=("mla",),
    config=configs.YOUTU,
    recipe=_recipe(35),
)

V1 = TinyModel(
    name="v1",
    description="A model like deepseek-moe-16b, with multi-head attention and greedy softmax routing.",
    areas=("mha", "rope", "routing", "moe"),
    config=configs.V1,
    recipe=_recipe(15),
    positions=_NEAR[4:],
)

V1_ALTERNATING = replace(
    V1,
    name="v1-alternating",
    description="A model like V1 with two key heads, normalised routing, and experts in every second layer.",
    config=configs.V1
    | {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 2,
        "num_key_value_heads": 2,
        "norm_topk_prob": True,
    },
    recipe=_recipe(16),
    positions=_NEAR[8:],
)

V1_SERVED = TinyModel(
    name="v1-served",
    description="One dense layer of a model like V1, with two key heads. vLLM 0.9 cannot run V1's experts on a CPU.",
    areas=("mha", "rope"),
    config=configs.V1 | {"num_hidden_layers": 1, "hidden_size": 128, "num_key_value_heads": 2},
    recipe=_recipe(29),
    positions=V3_SERVED.positions,
)

_KEY_NORM_BIAS = Rule("k_norm.bias", deviation=0.3)

V32 = TinyModel(
    name="v32",
    description="A model like V3.2, whose indexer keeps 6 of up to 20 keys.",
    areas=("indexer", "mla"),
    config=configs.V32,
    recipe=_recipe(17, _NEGATIVE_BIAS, _KEY_NORM_BIAS),
    positions=(*_NEAR, 90, 93, 94, 97),
)

GLM = replace(
    V32,
    name="glm",
    description="A model like GLM-5.2: an interleaved indexer, a shared selection, and latents near the epsilon.",
    config=configs.GLM,
    recipe=_recipe(18, _NEGATIVE_BIAS, _KEY_NORM_BIAS, Rule("_a_proj", gain=0.25)),
    positions=_NEAR,
)

_V4_RULES = (
    Rule("hc_head_scale", mean=1.5, deviation=0.2, float32=True),
    Rule("hc_head_base", deviation=1.0, float32=True),
    Rule("_scale", mean=2.5, deviation=0.4, float32=True),
    Rule("_base", deviation=2.5, float32=True),
    Rule("_fn", gain=1.0, float32=True),
    Rule("attn_sink", deviation=1.0, float32=True),
    Rule("gate.bias", mean=-2.0, deviation=0.2, float32=True),
)

V4 = TinyModel(
    name="v4",
    description="A model like V4 with sliding-window layers, one hash router, and Sinkhorn steps that do not converge.",
    areas=("hc",),
    config=configs.V4,
    recipe=_recipe(9, *_V4_RULES),
    positions=tuple(range(14)),
)

V4_COMPRESSED = TinyModel(
    name="v4-compressed",
    description="A model like V4 with ratios 0, 4 and 128, whose indexer keeps 4 of up to 33 entries.",
    areas=("v4", "indexer", "routing", "moe", "hc"),
    config=configs.V4_COMPRESSED,
    recipe=_recipe(19, Rule(".ape", deviation=1.0, float32=True), *_V4_RULES),
    positions=tuple(range(134)),
    decode_steps=8,  # The second closes a block of each ratio, and the sixth another of 4.
    left_out=("*.mid", "*n_hc.*", "*rope*", "*latent"),
)

V4_PUBLISHED_HEADS = replace(
    V4_COMPRESSED,
    name="v4-published-heads",
    description="A model like V4 with its published head widths, ratios 4 and 128, and biased routing.",
    config=configs.V4_PUBLISHED_HEADS,
    recipe=replace(V4_COMPRESSED.recipe, seed=25),
)

V4_MTP = TinyModel(
    name="v4-mtp",
    description="A sliding-window layer like V4's, and one module for multi-token prediction.",
    areas=("mtp", "v4", "hc"),
    config=configs.V4_PUBLISHED_HEADS
    | {"num_hidden_layers": 1, "compress_ratios": [0, 0], "num_nextn_predict_layers": 1},
    recipe=_recipe(26, *_V4_RULES),
    positions=tuple(range(12)),
)

V41 = TinyModel(
    name="v41",
    description="A model like V4.1 without Engram: shared entries of ratios 2 and 1, and selection in two levels.",
    areas=("v4.1", "indexer", "routing", "moe", "hc"),
    config=configs.V41,
    recipe=_recipe(30, *_V4_RULES),
    positions=tuple(range(26)),
    chunk_ends=(9,),  # Both chunks end inside a pair.
    decode_steps=5,
)

V41_ENGRAM = TinyModel(
    name="v41-engram",
    description="A model like V4.1 with Engram before two layers, and three image tokens in its prompt.",
    areas=V41.areas,
    config=configs.V41_ENGRAM,
    recipe=_recipe(31, Rule("_weight", mean=1.0, deviation=0.5), *_V4_RULES),
    positions=tuple(range(len(vocabulary.PROMPT))),
    chunk_ends=(7, 12, 15),  # The third chunk is the image.
    decode_steps=5,
    left_out=("*.attn.heads",),
    tokens=vocabulary.PROMPT,
    tokenizer=vocabulary.tokenizer_text(),
)


def _for_llama_cpp(model: TinyModel, likeness: str, seed: int, **changes: Any) -> TinyModel:
    """llama.cpp takes no gaps in the positions, and a GGUF keeps one mscale: any for V2 and V3, and otherwise 1."""
    config: dict[str, Any] = model.config | {"hidden_size": min(model.config["hidden_size"], 32)} | changes
    if (yarn := config["rope_scaling"]) and "mscale" in yarn:
        mscale = yarn["mscale_all_dim"] if config["model_type"] in ("deepseek_v2", "deepseek_v3") else 1.0
        config["rope_scaling"] = yarn | {"mscale": mscale, "mscale_all_dim": mscale}
    length = 24 if "hc_mult" in config else 16 if "index_topk" in config else 10
    return replace(
        model,
        name=f"{model.name}-gguf",
        description=f"A model like {likeness}, with only the settings that a GGUF can hold.",
        config=config,
        recipe=replace(model.recipe, seed=seed),
        positions=tuple(range(length)),
        decode_steps=4,
        chunk_ends=(length // 2 - 1,),
        left_out=("*_in", "*.router.logits", "final_norm"),
    )


V1_GGUF = _for_llama_cpp(V1, "deepseek-moe-16b", 40)
V2_LITE_GGUF = _for_llama_cpp(V2_LITE, "V2-Lite", 41, num_hidden_layers=2)
V2_GGUF = _for_llama_cpp(V2, "V2", 46, num_hidden_layers=2)
V3_GGUF = _for_llama_cpp(V3, "V3", 43, num_hidden_layers=2)
V32_GGUF = _for_llama_cpp(V32, "V3.2", 44, index_head_dim=64)
V4_GGUF = _for_llama_cpp(
    V4_COMPRESSED,
    "V4 with ratios 0 and 4",
    45,
    num_hidden_layers=2,
    compress_ratios=[0, 4],
    hc_mult=4,
    index_head_dim=64,
    index_topk=2,
)
