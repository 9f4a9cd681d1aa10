"""The names and shapes of the tensors in a published checkpoint."""

from typing import Any

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(config: Config) -> Shapes:
    """Every tensor of the model that `config` describes."""
    return _v4_model(config) if config["model_type"] == "deepseek_v4" else _hub_model(config)


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _swiglu(names: tuple[str, str, str], hidden: int, width: int) -> Shapes:
    gate, up, down = (f"{name}.weight" for name in names)
    return {gate: (width, hidden), up: (width, hidden), down: (hidden, width)}


def _moe(config: Config, names: tuple[str, str, str]) -> Shapes:
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    shapes: Shapes = {"gate.weight": (experts, hidden)}
    for expert in range(experts):
        shapes |= _under(f"experts.{expert}.", _swiglu(names, hidden, width))
    return shapes | _under("shared_experts.", _swiglu(names, hidden, width * config["n_shared_experts"]))


def _hub_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    shapes: Shapes = {
        "kv_a_proj_with_mqa.weight": (latent + rotated, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (plain + value), latent),
        "o_proj.weight": (hidden, heads * value),
    }
    if rank is None:
        return shapes | {"q_proj.weight": (heads * (plain + rotated), hidden)}
    return shapes | {
        "q_a_proj.weight": (rank, hidden),
        "q_a_layernorm.weight": (rank,),
        "q_b_proj.weight": (heads * (plain + rotated), rank),
    }


def _hub_ffn(config: Config, layer: int) -> Shapes:
    names = ("gate_proj", "up_proj", "down_proj")
    if layer < config["first_k_dense_replace"] or layer % config["moe_layer_freq"]:
        return _swiglu(names, config["hidden_size"], config["intermediate_size"])
    shapes = _moe(config, names)
    if config["topk_method"] == "noaux_tc":
        shapes["gate.e_score_correction_bias"] = (config["n_routed_experts"],)
    return shapes


def _hub_model(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    table = (config["vocab_size"], hidden)
    shapes: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,), "lm_head.weight": table}
    for layer in range(config["num_hidden_layers"]):
        parts: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        parts |= _under("self_attn.", _hub_attention(config)) | _under("mlp.", _hub_ffn(config, layer))
        shapes |= _under(f"model.layers.{layer}.", parts)
    return shapes


def _v4_attention(config: Config) -> Shapes:
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    return {
        "wq_a.weight": (rank, hidden),
        "q_norm.weight": (rank,),
        "wq_b.weight": (heads * width, rank),
        "wkv.weight": (width, hidden),
        "kv_norm.weight": (width,),
        "attn_sink": (heads,),
        "wo_a.weight": (groups * config["o_lora_rank"], heads * width // groups),
        "wo_b.weight": (hidden, groups * config["o_lora_rank"]),
    }


def _v4_ffn(config: Config, layer: int) -> Shapes:
    shapes = _moe(config, ("w1", "w3", "w2"))
    if layer < config["num_hash_layers"]:
        return shapes | {"gate.tid2eid": (config["vocab_size"], config["num_experts_per_tok"])}
    return shapes | {"gate.bias": (config["n_routed_experts"],)}


def _v4_model(config: Config) -> Shapes:
    hidden, streams = config["hidden_size"], config["hc_mult"]
    table, mixes = (config["vocab_size"], hidden), (2 + streams) * streams
    connection: Shapes = {"fn": (mixes, streams * hidden), "base": (mixes,), "scale": (3,)}
    shapes: Shapes = {"embed.weight": table, "norm.weight": (hidden,), "head.weight": table}
    shapes |= _under("hc_head_", {"fn": (streams, streams * hidden), "base": (streams,), "scale": (1,)})
    for layer in range(config["num_hidden_layers"]):
        parts: Shapes = {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,)}
        parts |= _under("hc_attn_", connection) | _under("attn.", _v4_attention(config))
        parts |= _under("hc_ffn_", connection) | _under("ffn.", _v4_ffn(config, layer))
        shapes |= _under(f"layers.{layer}.", parts)
    return shapes
