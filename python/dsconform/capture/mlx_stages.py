"""Where the stages of V4.1 are in mlx-lm. Its modules have no hooks, so each gets a subclass that reports its calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
import torch

Add = Callable[[str, torch.Tensor], None]
"""Takes a stage's rows of one forward call on one sequence, with the token axis first."""
_Pick = Callable[[Any, Any], dict[str, Any]]
"""Finds stages in a module's first argument and its result."""


@contextmanager
def watching(network: Any, add: Add) -> Iterator[None]:
    """Gives `add` every stage that `network` computes meanwhile."""
    with ExitStack() as watches:
        for module, pick in _model(network):
            watches.enter_context(_reporting(module, "", pick, add))
        for index, layer in enumerate(network.model.layers):
            for module, pick in _layer(layer):
                watches.enter_context(_reporting(module, f"layers.{index}.", pick, add))
        yield


def _model(network: Any) -> Iterator[tuple[Any, _Pick]]:
    yield network.model.embed_tokens, lambda _, y: {"embed": y[0]}
    yield network.model.norm, lambda x, y: {"head_hc.mixed": x[0], "final_norm": y[0]}
    yield network.lm_head, lambda _, y: {"logits": y[0]}


def _layer(layer: Any) -> Iterator[tuple[Any, _Pick]]:
    attention = layer.self_attn
    yield layer.attn_hc, lambda _, y: {"mid_pre": y[0][0], "attn_hc.post": y[1][0], "attn_hc.comb": y[2][0]}
    yield layer.input_layernorm, lambda x, y: {"attn_hc.mixed": x[0], "attn_in": y[0]}
    yield attention.q_a_norm, lambda _, y: {"attn.q_latent": y[0]}
    yield attention.kv_norm, lambda _, y: {"attn.latent": y[0]}
    if attention.is_index_source:
        yield attention.indexer, lambda _, y: {"indexer.ids": _padded(y[0][0], attention.indexer.index_topk)}
    yield attention.o_a_proj, lambda x, _: {"attn.heads": x.reshape(-1, attention.num_heads, attention.head_dim)}
    yield attention, lambda _, y: {"attn_out": y[0]}
    yield layer.ffn_hc, lambda x, y: {"mid": x[0], "ffn_hc.post": y[1][0], "ffn_hc.comb": y[2][0]}
    yield layer.post_attention_layernorm, lambda x, y: {"ffn_hc.mixed": x[0], "ffn_in": y[0]}
    yield layer.mlp.gate, lambda _, y: {"router.ids": y[0].astype(mx.int32), "router.weights": y[1]}
    yield layer.mlp, lambda _, y: {"ffn_out": y[0]}
    yield layer, lambda _, y: {"out": y[0][0], "out_pre": y[1][0]}


def _padded(ids: Any, width: int) -> Any:
    """An indexer gives fewer ids while there are fewer entries."""
    return mx.concatenate([ids, mx.full((ids.shape[0], width - ids.shape[1]), -1, ids.dtype)], axis=1)


@contextmanager
def _reporting(module: Any, prefix: str, pick: _Pick, add: Add) -> Iterator[None]:
    own = type(module)

    def call(self: Any, *args: Any, **keywords: Any) -> Any:
        result = own.__call__(self, *args, **keywords)
        for stage, value in pick(args[0], result).items():
            add(prefix + stage, _tensor(value))
        return result

    module.__class__ = type(own.__name__, (own,), {"__call__": call})
    try:
        yield
    finally:
        module.__class__ = own


def _tensor(array: Any) -> torch.Tensor:
    """numpy has no bfloat16."""
    if array.dtype == mx.bfloat16:
        return _tensor(array.astype(mx.float32)).bfloat16()
    return torch.from_numpy(np.array(array))
