"""Lets the usual wrapper of a Triton kernel run without a GPU: tensors stay on the CPU, and claim to be on one."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dsconform.candidate.data_flow import DataFlow


@dataclass(frozen=True)
class Gpu:
    """An emulated GPU, as the harness describes it. The fields have the names of torch's device properties."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    L2_cache_size: int
    total_memory: int = 80 << 30
    warp_size: int = 32


DEVICE = torch.device("cuda", 0)

# These hand a tensor's values to code that torch's dispatcher does not see.
_ESCAPES = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


def _on_cpu(value: object) -> object:
    is_cuda = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_cuda else value


class PretendCuda(TorchFunctionMode):
    """Also tells `flow` of the values that leave torch."""

    def __init__(self, flow: DataFlow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        answers = {torch.Tensor.device.__get__: DEVICE, torch.Tensor.is_cuda.__get__: True, torch.Tensor.get_device: 0}
        for question, answer in answers.items():
            if function == question:
                return answer
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        if function in _ESCAPES:
            self._flow.note_escape(args[0], is_writable=function is not torch.Tensor.tolist)
        return function(*map(_on_cpu, args), **kwargs)


def describe_gpu(gpu: Gpu) -> None:
    """Makes `torch.cuda` answer for `gpu`. `is_available` stays false, or torch itself would look for a driver."""
    answers = {
        "get_device_properties": gpu,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_device_name": gpu.name,
        "is_bf16_supported": True,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.device = torch.cuda.device_of = contextlib.nullcontext
