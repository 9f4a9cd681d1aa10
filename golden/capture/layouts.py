"""The names and shapes of the tensors in a published checkpoint."""

from typing import Any

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(config: Config) -> Shapes:
    """Every tensor of the model that `config` describes, apart from copies."""
    return {"deepseek_v4": _v4_model, "deepseek_v41": _v41_model}.get(config["model_type"], _hub_model)(config)


def copied_tensors(config: Config) -> dict[str, str]:
    """Before V4, each prediction module stores the embedding and the head again. Maps each copy to its original."""
    if config["model_type"].startswith("deepseek_v4"):
        return {}
    originals = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
    return {
        f"model.layers.{layer}.{copy}": original
        for layer in prediction_layers(config)
        for copy, original in originals.items()
    }


def prediction_layers(config: Config) -> range:
    """The numbers that the prediction modules have as layers."""
    return range(config["num_hidden_layers"], config["num_hidden_layers"] + config["num_nextn_predict_layers"])


def _norms(config: Config, *names: str) -> Shapes:
    return {f"{name}.weight": (config["hidden_size"],) for name in names}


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
    if shared := config["n_shared_experts"]:
        shapes |= _under("shared_experts.", _swiglu(names, hidden, width * shared))
    return shapes


def _multi_head_attention(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    keys = (hidden // config["num_attention_heads"] * config["num_key_value_heads"], hidden)
    square = (hidden, hidden)
    return {"q_proj.weight": square, "k_proj.weight": keys, "v_proj.weight": keys, "o_proj.weight": square}


def _latent_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    shapes: Shapes = {
        "kv_a_proj_with_mqa.weight": (latent + rotated, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (plain + value), latent),
        "o_proj.weight": (hidden, heads * value),
    }
    if config["attention_bias"]:
        shapes |= {"q_a_proj.bias": (rank,), "kv_a_proj_with_mqa.bias": (latent + rotated,), "o_proj.bias": (hidden,)}
    if rank is None:
        return shapes | {"q_proj.weight": (heads * (plain + rotated), hidden)}
    return shapes | {
        "q_a_proj.weight": (rank, hidden),
        "q_a_layernorm.weight": (rank,),
        "q_b_proj.weight": (heads * (plain + rotated), rank),
    }


def _index_queries(config: Config) -> Shapes:
    heads = config["index_n_heads"]
    return {
        "wq_b.weight": (heads * config["index_head_dim"], config["q_lora_rank"]),
        "weights_proj.weight": (heads, config["hidden_size"]),
    }


def _hub_attention(config: Config, layer: int) -> Shapes:
    if config["model_type"] == "deepseek":
        return _multi_head_attention(config)
    shares_selection = "indexer_types" in config and config["indexer_types"][layer] == "shared"
    if "index_topk" not in config or shares_selection:
        return _latent_attention(config)
    width = config["index_head_dim"]
    keys: Shapes = {"wk.weight": (width, config["hidden_size"]), "k_norm.weight": (width,), "k_norm.bias": (width,)}
    return _latent_attention(config) | _under("indexer.", _index_queries(config) | keys)


def _hub_ffn(config: Config, layer: int) -> Shapes:
    names = ("gate_proj", "up_proj", "down_proj")
    if layer < config["first_k_dense_replace"] or layer % config["moe_layer_freq"]:
        return _swiglu(names, config["hidden_size"], config["intermediate_size"])
    shapes = _moe(config, names)
    if config.get("topk_method") == "noaux_tc":
        shapes["gate.e_score_correction_bias"] = (config["n_routed_experts"],)
    return shapes


def _implied(config: Config) -> Config:
    """What the config of one of V3's relatives leaves out or spells otherwise."""
    routed = {"first_k_dense_replace": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
    match config["model_type"]:
        case "glm4_moe_lite":
            return routed
        case "sarvam_mla":
            experts = {"n_routed_experts": config["num_experts"], "n_shared_experts": config["num_shared_experts"]}
            return routed | experts | {"q_lora_rank": None}
        case "youtu":
            return {"first_k_dense_replace": config["num_hidden_layers"], "tie_word_embeddings": True}
    return {}


def _hub_model(config: Config) -> Shapes:
    config = _implied(config) | config
    hidden = config["hidden_size"]
    table = (config["vocab_size"], hidden)
    shapes: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for layer in range(prediction_layers(config).stop):
        parts = _norms(config, "input_layernorm", "post_attention_layernorm")
        parts |= _under("self_attn.", _hub_attention(config, layer)) | _under("mlp.", _hub_ffn(config, layer))
        if layer in prediction_layers(config):
            parts |= _norms(config, "enorm", "hnorm", "shared_head.norm") | {"eh_proj.weight": (hidden, 2 * hidden)}
        shapes |= _under(f"model.layers.{layer}.", parts)
    return shapes


def _compressor(config: Config, ratio: int, width: int) -> Shapes:
    projected = 2 * width if ratio == 4 else width
    matrix = (projected, config["hidden_size"])
    return _under(
        "compressor.",
        {"wkv.weight": matrix, "wgate.weight": matrix, "ape": (ratio, projected), "norm.weight": (width,)},
    )


def _v4_attention(config: Config, ratio: int) -> Shapes:
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    shapes: Shapes = {
        "wq_a.weight": (rank, hidden),
        "q_norm.weight": (rank,),
        "wq_b.weight": (heads * width, rank),
        "wkv.weight": (width, hidden),
        "kv_norm.weight": (width,),
        "attn_sink": (heads,),
        "wo_a.weight": (groups * config["o_lora_rank"], heads * width // groups),
        "wo_b.weight": (hidden, groups * config["o_lora_rank"]),
    }
    if ratio == 4:
        shapes |= _under("indexer.", _index_queries(config) | _compressor(config, ratio, config["index_head_dim"]))
    return shapes | _compressor(config, ratio, width) if ratio else shapes


def _v4_ffn(config: Config, layer: int) -> Shapes:
    shapes = _moe(config, ("w1", "w3", "w2"))
    if layer < config["num_hash_layers"]:
        return shapes | {"gate.tid2eid": (config["vocab_size"], config["num_experts_per_tok"])}
    return shapes | {"gate.bias": (config["n_routed_experts"],)}


def _hyper_connected(config: Config, attention: Shapes, ffn: Shapes) -> Shapes:
    streams = config["hc_mult"]
    mixes = (2 + streams) * streams
    connection: Shapes = {"fn": (mixes, streams * config["hidden_size"]), "base": (mixes,), "scale": (3,)}
    shapes = _norms(config, "attn_norm", "ffn_norm") | _under("hc_attn_", connection) | _under("attn.", attention)
    return shapes | _under("hc_ffn_", connection) | _under("ffn.", ffn)


def _v4_layer(config: Config, layer: int) -> Shapes:
    return _hyper_connected(config, _v4_attention(config, config["compress_ratios"][layer]), _v4_ffn(config, layer))


def _v4_model(config: Config) -> Shapes:
    hidden, streams = config["hidden_size"], config["hc_mult"]
    table, square = (config["vocab_size"], hidden), (hidden, hidden)
    head = _under("hc_head_", {"fn": (streams, streams * hidden), "base": (streams,), "scale": (1,)})
    shapes = head | _norms(config, "norm") | {"embed.weight": table, "head.weight": table}
    for layer in range(config["num_hidden_layers"]):
        shapes |= _under(f"layers.{layer}.", _v4_layer(config, layer))
    for depth, layer in enumerate(prediction_layers(config)):
        parts = head | _norms(config, "enorm", "hnorm", "norm") | {"e_proj.weight": square, "h_proj.weight": square}
        shapes |= _under(f"mtp.{depth}.", parts | _v4_layer(config, layer))
    return shapes


def _v41_attention(config: Config, layer: int) -> Shapes:
    width, key_width = config["head_dim"], config["index_head_dim"]
    shapes = _v4_attention(config, 0)
    if layer in config["index_source_layer_ids"]:
        shapes |= _under("indexer.", _index_queries(config))
    if layer in config["kv_source_layer_ids"]:
        matrices = ("wkv", "wgate") if config["compress_ratios"][layer] > 1 else ("wkv",)
        shapes |= {f"compressor.{name}.weight": (width, config["hidden_size"]) for name in matrices}
        shapes["compressor.norm.weight"] = (width,)
        shapes |= _under("indexer.", {"wk.weight": (key_width, width), "k_norm.weight": (key_width,)})
    return shapes


def _engram(config: Config, rows: int) -> Shapes:
    hidden, streams, width = config["hidden_size"], config["hc_mult"], config["engram_head_dim"]
    lookups = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    return {
        "embed.weight": (rows, width),
        "wkv.weight": ((streams + 1) * hidden, lookups * width),
        "q_weight": (streams, hidden),
        "k_weight": (streams, hidden),
    }


def _v41_model(config: Config) -> Shapes:
    table = (config["vocab_size"], config["hidden_size"])
    shapes = _norms(config, "norm") | {"embed.weight": table, "head.weight": table}
    biases = ("gate.bias", "gate.bias_vl") if "vision_config" in config else ("gate.bias",)
    ffn = _moe(config, ("w1", "w3", "w2")) | dict.fromkeys(biases, (config["n_routed_experts"],))
    for layer in range(config["num_hidden_layers"]):
        shapes |= _under(f"layers.{layer}.", _hyper_connected(config, _v41_attention(config, layer), ffn))
    for layer, rows in zip(config.get("engram_layer_ids", ()), config.get("engram_num_embeddings", ()), strict=True):
        shapes |= _under(f"layers.{layer}.engram.", _engram(config, rows))
    return shapes
