"""Answers the harness's requests with a user's function."""

import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from dsconform.candidate import clock
from dsconform.candidate.call import Call
from dsconform.candidate.channel import Channel, Message
from dsconform.candidate.function import Function
from dsconform.candidate.pretend_cuda import CARDS, PretendCuda, describe_card

if TYPE_CHECKING:
    from dsconform.candidate.triton_driver import Driver
    from dsconform.candidate.triton_launch import Emulator

PROTOCOL = "dsconform-protocol-1"


def _device(asked: str | None, has_triton: bool) -> str:
    without_gpu = "emulator" if has_triton else "cpu"
    if asked == "gpu" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU")
    if asked not in (None, "gpu", without_gpu):
        raise RuntimeError(f"a {'triton' if has_triton else 'python'} candidate runs on the gpu or the {without_gpu}")
    return asked or ("gpu" if torch.cuda.is_available() else without_gpu)


class Server:
    """One function, and the one that prepares its calls."""

    def __init__(
        self, channel: Channel, opening: Message, function: str, prepare: str | None, has_triton: bool
    ) -> None:
        self.device = _device(opening["device"], has_triton)
        self._names, self._seed = opening["names"], opening["seed"]
        self._software = f"torch {torch.__version__}"
        self._emulation: tuple[Emulator, Driver] | None = None
        self._loaded: tuple[Call, Callable[[], object]] | None = None
        if has_triton:
            self._set_up_triton(channel, opening["card"])
        torch.set_grad_enabled(False)
        with self._as_on_device():
            self._function, self._prepare = Function(function), Function(prepare) if prepare else None
        (self._prepare or self._function).require_known(self._names)

    def _set_up_triton(self, channel: Channel, card: str) -> None:
        import triton

        self._software += f" and triton {triton.__version__}"
        if self.device == "emulator":
            from dsconform.candidate.triton_driver import Driver
            from dsconform.candidate.triton_launch import Emulator

            emulator = Emulator(channel)
            self._emulation = emulator, Driver(emulator, CARDS[card])
            self._emulation[1].install()
            describe_card(CARDS[card])

    def _as_on_device(self) -> contextlib.AbstractContextManager[object]:
        return PretendCuda() if self._emulation else contextlib.nullcontext()

    def greeting(self) -> Message:
        hardware = torch.cuda.get_device_name() if self.device == "gpu" else None
        threads = torch.get_num_threads() if self.device == "cpu" else None
        site = {"device": self.device, "hardware": hardware, "software": self._software, "threads": threads}
        return {"type": "ready", "protocol": PROTOCOL, **site}

    def answer(self, request: Message) -> Message:
        if request["type"] == "time":
            assert self._loaded is not None, "`time` follows `load`"
            timer = clock.on_gpu if self.device == "gpu" else clock.on_cpu
            return {"type": "done", "seconds": timer(self._loaded[1], request["calls"])}
        self._loaded = None  # Its memory is free for the next.
        call, work = self._loaded = self._load(request)
        if request["type"] == "run":
            with self._as_on_device():
                result = work()
            call.take(result)
            call.write_back()
        return {"type": "done"}

    def _load(self, request: Message) -> tuple[Call, Callable[[], object]]:
        call = Call(request, "cuda" if self.device == "gpu" else "cpu")
        if self._emulation:
            emulator, driver = self._emulation
            emulator.spans, emulator.is_preparing = call.spans, True
            driver.retune(json.dumps([self._seed, request["tensors"], request["settings"]]))
        with self._as_on_device():
            prepared = self._prepare.bind(call.values, self._names)() if self._prepare else None
        if not isinstance(prepared, dict | None):
            raise TypeError(f"`prepare` returns a dict of more arguments; got a {type(prepared).__name__}")
        if self._emulation:
            self._emulation[0].is_preparing = False
        return call, self._function.bind(call.values | (prepared or {}), self._names)
