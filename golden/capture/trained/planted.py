"""Bugs to plant in a V3 model that transformers has loaded. Each lasts as long as its context."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

Change = tuple[Any, str, Any]
"""An object, one of its attributes, and the value to give that."""

_WRONG_HEAD = 4
_WRONG_EXPERT = 7


@dataclass(frozen=True)
class PlantedBug:
    """One way to get the model wrong."""

    changes: Callable[[Any], Iterable[Change]]
    needs_experts: bool = False
    needs_long_prompt: bool = False
    """Whether its error grows with the position, and is within 16-bit rounding on the standard prompts."""

    @contextmanager
    def planted_in(self, network: Any) -> Iterator[None]:
        """Makes the changes, and undoes them afterwards."""
        with ExitStack() as undo:
            for owner, name, value in self.changes(network):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield


def _middle_layer(network: Any) -> Any:
    return network.model.layers[len(network.model.layers) // 2]


def _softmax_scale(factor: float, network: Any) -> Iterator[Change]:
    for layer in network.model.layers:
        yield layer.self_attn, "scaling", layer.self_attn.scaling * factor


def _softmax_scale_in_one_layer(network: Any) -> Iterator[Change]:
    attention = _middle_layer(network).self_attn
    yield attention, "scaling", attention.scaling * 1.02


def _epsilon(network: Any) -> Iterator[Change]:
    for layer in network.model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            yield norm, "variance_epsilon", norm.variance_epsilon * 10


def _head_rotates_backwards(_network: Any) -> Iterator[Change]:
    rotate = modeling.apply_rotary_pos_emb_interleave

    def wrong(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = rotate(q, k, cos, sin)
        queries[:, _WRONG_HEAD] = rotate(q, k, cos, -sin)[0][:, _WRONG_HEAD]
        return queries, keys

    yield modeling, "apply_rotary_pos_emb_interleave", wrong


def _bfloat16_frequencies(network: Any) -> Iterator[Change]:
    rotary = network.model.rotary_emb
    yield rotary, "inv_freq", rotary.inv_freq.bfloat16().float()


def _decode_position(network: Any) -> Iterator[Change]:
    rotary = network.model.rotary_emb
    tables = rotary.forward
    yield rotary, "forward", lambda x, position_ids: tables(x, position_ids + (position_ids.shape[-1] == 1))


def _undeclared_fp8_cache(_network: Any) -> Iterator[Change]:
    expand = modeling.DeepseekV3Attention.expand_kv

    def rounded(attention: Any, *entries: Tensor) -> Any:
        return expand(attention, *(entry.to(torch.float8_e4m3fn).to(entry.dtype) for entry in entries))

    yield modeling.DeepseekV3Attention, "expand_kv", rounded


def _expert_scale(network: Any) -> Iterator[Change]:
    weight = _middle_layer(network).mlp.experts.down_proj
    scaled = weight.data.clone()
    scaled[_WRONG_EXPERT] *= 1.1
    yield weight, "data", scaled


def _bfloat16_router(_network: Any) -> Iterator[Change]:
    def route(router: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = torch.nn.functional.linear(hidden.flatten(0, -2).bfloat16(), router.weight.bfloat16())
        weights, ids = logits.sigmoid().topk(router.top_k)
        return logits, (weights / weights.sum(-1, keepdim=True)).float(), ids

    yield modeling.DeepseekV3TopkRouter, "forward", route


BUGS = {
    "softmax-scale-1.01": PlantedBug(partial(_softmax_scale, 1.01)),
    "softmax-scale-1.02": PlantedBug(partial(_softmax_scale, 1.02)),
    "softmax-scale-1.02-in-one-layer": PlantedBug(_softmax_scale_in_one_layer),
    "epsilon-times-10": PlantedBug(_epsilon),
    "head-4-rotates-backwards": PlantedBug(_head_rotates_backwards),
    "bfloat16-frequencies": PlantedBug(_bfloat16_frequencies, needs_long_prompt=True),
    "decode-position-plus-1": PlantedBug(_decode_position),
    "undeclared-fp8-cache": PlantedBug(_undeclared_fp8_cache),
    "expert-7-times-1.1": PlantedBug(_expert_scale, needs_experts=True),
    "bfloat16-router": PlantedBug(_bfloat16_router, needs_experts=True),
}
