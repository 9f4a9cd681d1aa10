"""Writes a trained model's first layers as a DeepSeek-V3 checkpoint, with no training, and measures what that cost."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from trained.attention import Heads, latent_attention
from trained.experts import routed_experts, router_inputs
from trained.source import Config, ConversionError, Source, Weights

_KEPT_KEYS = ("hidden_size", "intermediate_size", "vocab_size", "rms_norm_eps", "bos_token_id", "eos_token_id")


def convert(source: Source, output: Path, layers: int, rotary_pairs: int) -> None:
    """Fills the folder `output`, with a shard for each layer so that memory holds no more."""
    if not 0 < layers <= source.config["num_hidden_layers"]:
        raise ConversionError(f"{source.folder} has {source.config['num_hidden_layers']} layers, not {layers}")
    heads = Heads.of(source.config, rotary_pairs)
    index: dict[str, str] = {}
    for number, weights in enumerate(_shards(source, heads, layers), start=1):
        name = f"model-{number:05}-of-{layers + 1:05}.safetensors"
        stored = {key: value if key.endswith("_bias") else value.bfloat16() for key, value in weights.items()}
        save_file({key: value.contiguous() for key, value in stored.items()}, output / name, {"format": "pt"})
        index |= dict.fromkeys(weights, name)
    (output / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=1))
    (output / "config.json").write_text(json.dumps(_config(source, heads, layers), indent=1))
    for path in source.folder.glob("tokenizer*.json"):
        shutil.copyfile(path, output / path.name)


def fidelity(source: Source, converted: Path, layers: int, text: str) -> str:
    """A sentence on how far the copy's predictions for `text` are from those of the source, cut to the same depth."""
    ids = torch.tensor([AutoTokenizer.from_pretrained(source.folder).encode(text)])

    def predictions(folder: Path) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, num_hidden_layers=layers)
        with torch.no_grad():
            return model(ids).logits[0].log_softmax(-1)

    before = predictions(source.folder)
    after = predictions(converted)
    divergence = (before.exp() * (before - after)).sum(-1).mean()
    agreement = (before.argmax(-1) == after.argmax(-1)).float().mean()
    return f"Against its source on {ids.numel()} tokens: KL {divergence:.4f}, top-1 agreement {agreement:.1%}."


def _shards(source: Source, heads: Heads, layers: int) -> Iterator[Weights]:
    generator = torch.Generator().manual_seed(0)
    inputs = router_inputs(source, layers) if source.has_experts else []
    for layer in range(layers):
        prefix = f"model.layers.{layer}."
        weights = latent_attention(source, prefix, heads, generator)
        copied = ["post_attention_layernorm.weight"]
        if source.has_experts:
            weights |= routed_experts(source, prefix, inputs[layer])
        else:
            copied += [f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
        weights |= {name: source[prefix + name] for name in copied}
        yield {prefix + name: value for name, value in weights.items()}
    embedding = source["model.embed_tokens.weight"]
    head = source["lm_head.weight" if "lm_head.weight" in source else "model.embed_tokens.weight"]
    yield {
        "model.embed_tokens.weight": embedding * source.config.get("embedding_multiplier", 1.0),
        "model.norm.weight": source["model.norm.weight"],
        "lm_head.weight": head / source.config.get("logits_scaling", 1.0),
    }


def _config(source: Source, heads: Heads, layers: int) -> Config:
    """In the Hub's dialect. A dense model still has to name some experts."""
    config = source.config
    return {key: config[key] for key in _KEPT_KEYS} | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "max_position_embeddings": 8192,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 0,
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.queries,
        "q_lora_rank": None,
        "kv_lora_rank": config["hidden_size"],
        "qk_nope_head_dim": heads.nope,
        "qk_rope_head_dim": heads.rope,
        "v_head_dim": heads.width,
        "rope_theta": config["rope_theta"] ** (2 * heads.rotary_pairs / heads.width),
        "first_k_dense_replace": 0 if source.has_experts else layers,
        "moe_intermediate_size": config["intermediate_size"],
        "n_routed_experts": config.get("num_local_experts", 4),
        "num_experts_per_tok": config.get("num_experts_per_tok", 2),
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
