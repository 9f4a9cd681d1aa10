"""The folder that a capture writes: `rankR/stepS.safetensors` for each forward call, and a name map."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from dsconform.capture.plan import CaptureError, Plan

Pick = Callable[[Any], Any]
PickInput = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def first(result: Any) -> Any:
    """A module's main result, whether or not others come with it."""
    return result[0] if isinstance(result, tuple | list) else result


def chosen_experts(result: Any) -> Any:
    """The one tensor of integers among a router's results. Its index differs between releases."""
    parts = result if isinstance(result, tuple) else ()
    return next((part for part in parts if isinstance(part, torch.Tensor) and not part.is_floating_point()), None)


def leading(args: tuple[Any, ...], _keywords: dict[str, Any]) -> Any:
    """A module's first argument."""
    return args[0]


def hidden_states(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The input of a layer or an attention block in vLLM and SGLang, which follows the positions."""
    return keywords["hidden_states"] if "hidden_states" in keywords else args[1]


class Dump:
    """One rank's part."""

    def __init__(self, folder: Path, rank: int, ranks: int, plan: Plan, metadata: dict[str, str]) -> None:
        """`metadata` is a trace's. The planned tokens are added, so that a copy that lost its last steps is refused."""
        self._folder = folder / f"rank{rank}"
        self._folder.mkdir()
        self._metadata = metadata | {"ranks": str(ranks), "planned_tokens": str(plan.tokens)}
        self._tensors: dict[str, torch.Tensor] = {}
        # Engines may gather the logits on the first rank only.
        self._required = {"logits"} if rank == 0 else set()
        self._step = 0
        self._hooks: list[Any] = []

    def add(self, stage: str, value: Any) -> None:
        """Keeps a copy, since engines overwrite their buffers. Anything but a tensor is ignored."""
        if isinstance(value, torch.Tensor):
            local = value.to_local() if hasattr(value, "to_local") else value
            self._tensors[stage] = local.detach().to("cpu", copy=True).contiguous()

    def output(self, stage: str, module: torch.nn.Module, pick: Pick = first, *, optional: bool = False) -> None:
        """Records `pick` of whatever `module` returns. Unless the stage is `optional`, every step must give it."""
        hook = module.register_forward_hook(lambda _module, _args, result: self.add(stage, pick(result)))
        self._keep(hook, stage, optional)

    def input(self, stage: str, module: torch.nn.Module, pick: PickInput = leading, *, optional: bool = False) -> None:
        """Records `pick` of the positional and keyword arguments of `module`."""
        hook = module.register_forward_pre_hook(
            lambda _module, args, keywords: self.add(stage, pick(args, keywords)), with_kwargs=True
        )
        self._keep(hook, stage, optional)

    def _keep(self, hook: Any, stage: str, optional: bool) -> None:
        self._hooks.append(hook)
        if not optional:
            self._required.add(stage)

    def unhook(self) -> None:
        """Leaves the model as it was found."""
        while self._hooks:
            self._hooks.pop().remove()

    def heads(self, prefix: str, attention: Any) -> None:
        """Records this rank's heads, if the attention is MLA. They alone can show which rank's attention is wrong."""
        if hasattr(attention, "o_proj") and hasattr(attention, "v_head_dim"):
            width = attention.v_head_dim
            self.input(prefix + "attn.heads", attention.o_proj, lambda args, _: _by_head(args[0], width), optional=True)

    def tokens(self, plan: Plan, index: int, positions: range) -> None:
        """Says that this step computes these `positions` of one sequence."""
        ids = torch.tensor([plan.sequences[index][positions.start : positions.stop]])
        self.add("input_ids", ids)
        self.add("positions", torch.tensor([positions]))
        self.add("sequence_ids", torch.full_like(ids, index))

    def end_step(self) -> None:
        """Writes what has been added since the last step."""
        if missing := sorted(self._required - self._tensors.keys()):
            raise CaptureError(f"in step {self._step}, the engine bypassed the hook that records `{missing[0]}`")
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
