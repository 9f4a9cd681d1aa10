"""Serves the steps of a decode as an engine with CUDA graphs does: what ran on the host stays as it was captured."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from dsconform import Unsupported, operators
from dsconform.operators import Operator, mutated_by, name_of, tensors_in

_PLAIN = (int, float, complex, str, bytes, range, slice, set, frozenset, type(None))


def _overwrite(captured: torch.Tensor, fresh: torch.Tensor, what: str) -> None:
    if captured.shape != fresh.shape:
        raise Unsupported(f"the shape of {what} depends on the values, so the call cannot be a CUDA graph")
    once = tuple(slice(None, None if stride else 1) for stride in captured.stride())
    captured[once].copy_(fresh[once])


def refreshed(captured: Any, fresh: Any, own_storages: set[int]) -> Any:
    """What a graph replay sees of the result of `prepare`: new values in the captured tensors, and the old host data.

    A view of the call's `own_storages` has its new values already.
    """
    if isinstance(captured, torch.Tensor) and isinstance(fresh, torch.Tensor):
        if captured is not fresh and captured.untyped_storage().data_ptr() not in own_storages:
            with torch.inference_mode():
                _overwrite(captured, fresh, "a tensor from `prepare`")
        return captured
    if isinstance(captured, _PLAIN) or type(captured).__module__ == "numpy":
        return captured
    if type(captured) is not type(fresh):
        return fresh
    if isinstance(captured, dict):
        return captured | {key: refreshed(captured[key], fresh[key], own_storages) for key in captured if key in fresh}
    if isinstance(captured, list | tuple):
        items = [refreshed(old, new, own_storages) for old, new in zip(captured, fresh, strict=False)]
        return getattr(captured, "_make", type(captured))([*items, *captured[len(items) :]])
    if (dataclasses.is_dataclass(captured) or isinstance(captured, SimpleNamespace)) and hasattr(captured, "__dict__"):
        vars(captured).update(refreshed(vars(captured), vars(fresh), own_storages))
        return captured
    return fresh


class Recording:
    """The emulator's CUDA graph: the launches of one call, and the operators between them, on the same memory."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def add_launch(self, run: Callable[[], None]) -> None:
        self._steps.append(run)

    def add_operator(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = name_of(operator)
        # A later change of a tensor's layout must not reach back.
        args, kwargs, result = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
        if name == "lift_fresh":
            self._steps.append(functools.partial(result.copy_, result.clone()))
        elif operators.touches_no_element(operator) or name in operators.UNINITIALISED:
            return
        elif mutated_by(operator, args, kwargs):
            self._steps.append(functools.partial(operator, *args, **kwargs))
        elif results := tensors_in(result):

            def compute_again() -> None:
                for captured, fresh in zip(results, tensors_in(operator(*args, **kwargs)), strict=True):
                    _overwrite(captured, fresh, f"the result of its `{name}`")

            self._steps.append(compute_again)

    def replay(self) -> None:
        with torch.inference_mode():
            for step in self._steps:
                step()


def capture_on_gpu(work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
    """The graph of `work`, which has been warmed up, and what it returned. The capture computes nothing."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            result = work()
    except RuntimeError as error:
        cause = str(error.__context__ or error).partition("\n")[0]
        raise Unsupported(f"it cannot be captured in a CUDA graph: {cause}") from error
    return graph, result
