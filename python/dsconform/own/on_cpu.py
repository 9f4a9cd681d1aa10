"""Keeps code that was written for a GPU on the CPU."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from dsconform.own import UnusableError
from dsconform.own.operation import mapped


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Suspends the caller's modes, default device and autocast, and runs compiled functions eagerly."""
    with contextlib.ExitStack() as stack:
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class OnCpu(TorchFunctionMode):
    """Turns every GPU tensor and device into the CPU's. `note_escape` is told of values that leave torch."""

    def __init__(self, note_escape: Callable[[Tensor], None] | None = None) -> None:
        super().__init__()
        self._note_escape = note_escape
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta):
            if id(value) not in self._copies:
                with _disable_current_modes():
                    self._copies[id(value)] = value, value.detach().cpu()
            return self._copies[id(value)][1]
        is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
        return "cpu" if is_gpu else value

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = mapped((args, kwargs or {}), self._moved)
        if function is Tensor.cuda:
            return args[0]
        if self._note_escape and function in (Tensor.numpy, Tensor.__array__) and args[0].is_floating_point():
            raise UnusableError("the reference computes in numpy, whose rounding cannot be followed; use PyTorch")
        if self._note_escape and function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            with _disable_current_modes():
                self._note_escape(args[0])
        return function(*args, **(kwargs or {}))
