"""Faults in one expert of a quantised copy, which are planted in its files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

from engines.llama_cpp_conversion import GGUF

LAYER, EXPERT = 1, 5
_FACTOR = 1.25
_SCALE_OFFSETS = {"Q8_0": (0,), "Q4_K": (0, 2), "Q6_K": (208,), "IQ4_XS": (0,), "IQ2_XS": (0,), "Q2_K": (80, 82)}
"""Where a block has its float16 numbers."""
_OWN, _NEXT = (f"layers.{LAYER}.mlp.experts.{index}." for index in (EXPERT, EXPERT + 1))
_STACK = f"layers.{LAYER}.mlp.switch_mlp."


def _stacks_in_gguf(folder: Path) -> list[Any]:
    tensors = [tensor for path in folder.glob("*.gguf") for tensor in GGUF.GGUFReader(path, "r+").tensors]
    return [tensor for tensor in tensors if tensor.name.startswith(f"blk.{LAYER}.") and "_exps" in tensor.name]


def _edit_shards(folder: Path, edit: Callable[[str, Any], tuple[str, Any]]) -> None:
    """Both experts are in one shard."""
    for path in folder.glob("*.safetensors"):
        save_file(dict(edit(name, tensor.clone()) for name, tensor in load_file(path).items()), path, {"format": "pt"})


def raise_scales(folder: Path) -> None:
    """Makes the expert's down projection a quarter larger."""

    def edit(name: str, tensor: Any) -> tuple[str, Any]:
        if ".down_proj." in name and name.endswith(("scale", "scales", "biases")) and (_OWN in name or _STACK in name):
            tensor[EXPERT if _STACK in name else ...] *= _FACTOR
        return name, tensor

    _edit_shards(folder, edit)
    for tensor in _stacks_in_gguf(folder):
        blocks = tensor.data[EXPERT].reshape(-1, GGUF.GGML_QUANT_SIZES[tensor.tensor_type][1])
        for offset in _SCALE_OFFSETS[tensor.tensor_type.name] if "down" in tensor.name else ():
            blocks[:, offset : offset + 2].view(np.float16)[...] *= _FACTOR


def swap_experts(folder: Path) -> None:
    """Exchanges all of the expert's matrices with the next one's."""
    pair, swapped = [EXPERT, EXPERT + 1], [EXPERT + 1, EXPERT]

    def edit(name: str, tensor: Any) -> tuple[str, Any]:
        if _STACK in name:
            stack = tensor.numpy() if not tensor.is_floating_point() else tensor
            stack[pair] = stack[swapped]
        return name.replace(_OWN, _NEXT) if _OWN in name else name.replace(_NEXT, _OWN), tensor

    _edit_shards(folder, edit)
    for tensor in _stacks_in_gguf(folder):
        tensor.data[pair] = tensor.data[swapped]


DAMAGES = {"raised scales": raise_scales, "swapped experts": swap_experts}
