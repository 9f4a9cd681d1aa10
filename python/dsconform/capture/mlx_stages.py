"""Where the stages of V4.1 are in mlx-lm. Its modules have no hooks, so each gets a subclass that reports its calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models import deepseek_v41

from dsconform.capture.plan import CaptureError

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
            watches.enter_context(_reporting_roundings(layer.self_attn, f"layers.{index}.", add))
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


def _reporting(module: Any, prefix: str, pick: _Pick, add: Add) -> AbstractContextManager[None]:
    def call(run: Callable[[], Any], x: Any, _: dict[str, Any]) -> Any:
        result = run()
        for stage, value in pick(x, result).items():
            add(prefix + stage, _tensor(value))
        return result

    return _wrapping(module, call)


def _reporting_roundings(attention: Any, prefix: str, add: Add) -> AbstractContextManager[None]:
    """Reports what attention has rounded. The compressed entries and their keys are read back from its cache."""

    def call(run: Callable[[], Any], x: Any, keywords: dict[str, Any]) -> Any:
        with _results_of("_fake_quant_fp8") as in_fp8, _results_of("_fake_quant_fp4") as in_fp4:
            result = run()
        stages = {"attn.window_entries": in_fp8[0][0]}
        cache, positions = keywords["cache"], keywords["start_pos"] + mx.arange(x.shape[1])
        if attention.is_kv_source:
            if cache.compress_kv is None:
                raise CaptureError(f"mlx-lm skips the indexer unless a prompt has at least {attention.ratio} tokens")
            stages["attn.shared_entries"] = _by_token(cache.compress_kv[0], positions, attention.ratio)
            stages["indexer.shared_keys"] = _by_token(cache.index_k[0], positions, attention.ratio)
        if attention.is_index_source:
            stages["indexer.queries"] = in_fp4[-1][0]
        for stage, value in stages.items():
            add(prefix + stage, _tensor(value))
        return result

    return _wrapping(attention, call)


def _by_token(entries: Any, positions: Any, ratio: int) -> Any:
    """For each position, the entry that it completes, or zeros."""
    completes = (positions + 1) % ratio == 0
    return mx.where(completes[:, None], entries[mx.where(completes, positions // ratio, 0)], 0)


@contextmanager
def _results_of(function: str) -> Iterator[list[Any]]:
    own, results = getattr(deepseek_v41, function), []

    def call(*args: Any, **keywords: Any) -> Any:
        results.append(own(*args, **keywords))
        return results[-1]

    with mock.patch.object(deepseek_v41, function, call):
        yield results


@contextmanager
def _wrapping(module: Any, wrapper: Callable[[Callable[[], Any], Any, dict[str, Any]], Any]) -> Iterator[None]:
    """Gives `wrapper` each call of `module` to make, with its first argument and its keywords."""
    own = type(module)

    def call(self: Any, *args: Any, **keywords: Any) -> Any:
        return wrapper(lambda: own.__call__(self, *args, **keywords), args[0], keywords)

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
