"""Granite's MoE block, rewritten as V3's.

Granite takes a softmax of the selected logits, and V3 normalises their sigmoids. The two agree where the logits are far
below zero. Adding one vector to every row of a router changes neither Granite's selection nor its weights, so that
vector is fitted on a little text to bring the largest logit down. The shared expert is zero.
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from trained.source import Source, Weights

_LARGEST_LOGIT = -4.0
"""Below it, the sigmoid is within 2% of the exponential."""
_TOPICS = ("objects", "execmodel", "exceptions", "naming", "debugger", "class", "for", "try")
_TOKENS_PER_TOPIC = 96
_RIDGE = 0.3
"""Relative to a typical channel's energy. The fit has fewer tokens than channels."""


def router_inputs(source: Source, layers: int) -> list[Tensor]:
    """What each layer's router sees of Python's manual, as `[tokens, d]`."""
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.bfloat16, num_hidden_layers=layers)
    seen: list[Tensor] = []
    for layer in model.model.layers:
        layer.post_attention_layernorm.register_forward_hook(lambda _module, _args, out: seen.append(out))
    encode = AutoTokenizer.from_pretrained(source.folder).encode
    # The topics begin alike, so each is entered at another place.
    ids = [encode(topics[name][150 * index : 2500])[:_TOKENS_PER_TOPIC] for index, name in enumerate(_TOPICS)]
    with torch.no_grad():
        model.model(torch.tensor(ids))
    return [rows.flatten(0, 1).float() for rows in seen]


def routed_experts(source: Source, prefix: str, inputs: Tensor) -> Weights:
    """One layer's router and experts. `inputs` is that layer's part of `router_inputs`."""
    prefix += "block_sparse_moe."
    router = source[prefix + "router.layer.weight"]
    wanted = _LARGEST_LOGIT - (inputs @ router.T).amax(-1)
    gram = inputs.T @ inputs
    ridge = _RIDGE * gram.diagonal().median() * torch.eye(len(gram))
    shift = torch.linalg.solve(gram + ridge, inputs.T @ wanted)
    weights = {"mlp.gate.weight": router + shift, "mlp.gate.e_score_correction_bias": torch.zeros(len(router))}
    downs = source[prefix + "output_linear.weight"] * source.config["residual_multiplier"]
    for index, (gate_up, down) in enumerate(zip(source[prefix + "input_linear.weight"], downs, strict=True)):
        for name, value in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            weights[f"mlp.experts.{index}.{name}_proj.weight"] = value
            weights[f"mlp.shared_experts.{name}_proj.weight"] = torch.zeros_like(value)
    return weights
