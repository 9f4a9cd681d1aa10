"""Which nodes of llama.cpp's graphs are which stages."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import torch

from dsconform.capture.llama_cpp_library import Model, Node

Table = dict[str, tuple[tuple[str, ...], int]]
"""For a node's name without its layer: the stage of each time that it occurs in a layer, and the stage's axes."""

_EVERY_MODEL: Table = {
    "attn_norm": (("attn_in",), 2),
    "ffn_norm": (("ffn_in",), 2),
    "ffn_moe_logits": (("router.logits",), 2),
    "ffn_moe_topk": (("router.ids",), 2),
    "ffn_out": (("ffn_out",), 2),
    "result_norm": (("final_norm",), 2),
    "result_output": (("logits",), 2),
}
_ONE_STREAM: Table = {
    "embd": (("embed",), 2),
    "top_k": (("indexer.ids",), 2),
    "kqv_out": (("attn.heads",), 2),
    "l_out": (("out",), 2),
}
_STREAMS: Table = {"hc_init": (("embed",), 3), "attn_derope": (("attn.heads",), 3), "attn_out": (("attn_out",), 2)}
_OF_ARCHITECTURE: dict[str, Table] = {
    **dict.fromkeys(("deepseek", "deepseek2", "mistral4", "deepseek32", "glm-dsa"), _ONE_STREAM),
    "deepseek4": _STREAMS | {"lid_top_k": (("indexer.ids",), 2), "l_last": (("out",), 3)},
    "deepseek41": _STREAMS
    | {
        "engram_out": (("engram.streams",), 3),
        "hc_pre": (("mid_pre", "out_pre"), 2),
        "idx_top_k": (("indexer.ids",), 2),
        "l_out": (("out",), 3),
    },
}
ARCHITECTURES = tuple(_OF_ARCHITECTURE)
ROTATED_LAYOUT = "interleaved"
"""The converter pairs neighbouring channels, whichever the original paired."""
_AFTER_ROPE = dict.fromkeys(("q_pe", "Qcur", "q"), "attn.q_rope") | dict.fromkeys(("k_pe", "Kcur", "kv"), "attn.k_rope")
"""The rotated channels are the last of each head. Other nodes share these names."""
_AFTER_WEIGHT = {"attn_q_a_norm": "attn.q_latent", "attn_kv_a_norm": "attn.latent", "attn_output": "attn_out"}
"""These stages have no name of their own. Each is the last node that uses a tensor of this module."""
_WEIGHT = re.compile(rf"blk\.(\d+)\.({'|'.join(_AFTER_WEIGHT)})\.(?:weight|scale)")


class Observer:
    """Collects the stages of each forward call.

    ggml rounds the input of each quantised matrix to 8 bits. Attention has five in a row, whose errors together would
    hide a small fault, so the stages between them are collected too.
    """

    def __init__(self, model: Model, finer: Table | None = None) -> None:
        """`finer` adds to the common stages."""
        self._table = _EVERY_MODEL | _OF_ARCHITECTURE[model.architecture] | (finer or {})
        self._ratios = model.counts("attention.compress_ratios")
        self._top_k = model.count("attention.indexer.top_k")
        self._heads = model.count("attention.head_count")
        self._layer = ""
        self._stages: dict[str, torch.Tensor] = {}

    def watch(self, node: Node) -> Callable[[], None] | None:
        """A `Watcher`."""
        name, _, layer = node.name.partition("-")
        if name in self._table and (not layer or layer.isdecimal()):
            # A selection that GLM's layers share is named after the last of them.
            layer = self._layer = self._layer if name == "top_k" else layer
            leaves, axes = self._table[name]
            stages = [f"layers.{layer}.{leaf}" if layer else leaf for leaf in leaves]
            return partial(self._keep, next((own for own in stages if own not in self._stages), stages[-1]), node, axes)
        if name in _AFTER_ROPE and node.rotated_channels:
            return partial(self._keep_rotated, f"layers.{layer}.{_AFTER_ROPE[name]}", node)
        weight = next(filter(None, map(_WEIGHT.fullmatch, node.source_names())), None)
        return partial(self._keep, f"layers.{weight[1]}.{_AFTER_WEIGHT[weight[2]]}", node, 2) if weight else None

    def _keep(self, stage: str, node: Node, axes: int) -> None:
        self._stages[stage] = node.value(axes)

    def _keep_rotated(self, stage: str, node: Node) -> None:
        rotated = node.value(3)[..., -node.rotated_channels :].contiguous()
        is_shared_key = stage.endswith("k_rope") and rotated.shape[1] == 1
        self._stages[stage] = rotated[:, 0] if is_shared_key else rotated

    def take(self, positions: Sequence[int]) -> dict[str, torch.Tensor]:
        """The stages of the call that has just computed these `positions`."""
        stages, self._stages = self._stages, {}
        if stages["embed"].ndim == 3:  # Each stream starts as the embedding.
            stages["embed"] = stages["embed"][:, 0]
        for name in [name for name in stages if name.endswith("attn.heads")]:
            stages[name] = stages[name].reshape(len(stages[name]), self._heads, -1)
        for name in [name for name in stages if name.endswith("indexer.ids")]:
            # llama.cpp fills a short selection with entries that are not visible yet, and then masks them.
            ratio = self._ratios[int(name.split(".")[1])] if self._ratios else 1
            ids = torch.where(stages[name] < (torch.tensor(positions)[:, None] + 1) // ratio, stages[name], -1)
            stages[name] = torch.nn.functional.pad(ids, (0, self._top_k - ids.shape[1]), value=-1)
        return stages
