"""The folder that a capture writes: `rankR/stepS.safetensors` for each forward call, and a name map."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Pick = Callable[[Any], Any]


def first(result: Any) -> Any:
    """A module's main result, whether or not others come with it."""
    return result[0] if isinstance(result, tuple | list) else result


class Dump:
    """One rank's part."""

    def __init__(self, folder: Path, rank: int, ranks: int, engine: str, version: str, dtype: torch.dtype) -> None:
        self._folder = folder / f"rank{rank}"
        self._folder.mkdir()
        self._metadata = {"engine": engine, "engine_version": version, "dtype": str(dtype), "ranks": str(ranks)}
        self._tensors: dict[str, torch.Tensor] = {}
        self._step = 0
        self._hooks: list[Any] = []

    def declare(self, key: str, value: str) -> None:
        """Adds to the metadata."""
        self._metadata[key] = value

    def add(self, stage: str, value: Any) -> None:
        """Keeps a copy, since engines overwrite their buffers. Anything but a tensor is ignored."""
        if isinstance(value, torch.Tensor):
            local = value.to_local() if hasattr(value, "to_local") else value
            self._tensors[stage] = local.detach().to("cpu", copy=True).contiguous()

    def output(self, stage: str, module: torch.nn.Module, pick: Pick = first) -> None:
        """Records `pick` of whatever `module` returns."""
        self._hooks.append(module.register_forward_hook(lambda _module, _args, result: self.add(stage, pick(result))))

    def input(self, stage: str, module: torch.nn.Module, pick: Pick = lambda value: value) -> None:
        """Records `pick` of the first argument of `module`."""
        self._hooks.append(module.register_forward_pre_hook(lambda _module, args: self.add(stage, pick(args[0]))))

    def unhook(self) -> None:
        """Leaves the model as it was found."""
        while self._hooks:
            self._hooks.pop().remove()

    def heads(self, prefix: str, attention: Any) -> None:
        """Records this rank's heads, if the attention is MLA. They alone can show which rank's attention is wrong."""
        if hasattr(attention, "o_proj") and hasattr(attention, "v_head_dim"):
            width = attention.v_head_dim
            self.input(prefix + "attn.heads", attention.o_proj, lambda heads: _by_head(heads, width))

    def end_step(self) -> None:
        """Writes what has been added since the last step."""
        save_file(self._tensors, self._folder / f"step{self._step}.safetensors", self._metadata)
        self._tensors, self._step = {}, self._step + 1

    def write_map(self, entries: dict[str, str]) -> None:
        """Says how the ranks share each stage that is not simply replicated. One rank does it for all."""
        entries = {
            "layers.{layer}.attn.heads": 'ranks = "concatenated", axis = -2',
            "logits": 'ranks = "gathered"',
        } | entries
        lines = [f'"{stage}" = {{ {keys}, optional = true }}' for stage, keys in entries.items()]
        if self._folder.name == "rank0":
            text = "\n".join(['format = "dsconform-map-1"', "", "[tensors]", *lines, ""])
            self._folder.with_name("map.toml").write_text(text, encoding="utf-8")


def _by_head(heads: Any, width: int) -> Any:
    """An engine may hand on its heads quantised already, as a tuple."""
    return heads.unflatten(-1, (-1, width)) if isinstance(heads, torch.Tensor) else None
