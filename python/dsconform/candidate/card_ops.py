"""Watches a function on the emulated GPU, and tells the harness of its launches."""

import contextlib
import ctypes
import functools
import json
import os
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import length_hint
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from dsconform.candidate.call import Call
from dsconform.candidate.channel import Channel, Message
from dsconform.candidate.data_flow import DataFlow
from dsconform.candidate.host_ops import HUGE_BYTES, GuardedOps
from dsconform.card import runtime, session, torch_operators
from dsconform.card.imports import after_import
from dsconform.card.torch_operators import unobserved, view_on_cpu
from dsconform.operators import CONSTANTS, Operator, name_of, tensors_in

_Watcher = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)
_WARP_THREADS = 32
# Every case has other shapes, and past this limit `torch.compile` would run eager code.
_RECOMPILATIONS = 4096


def _identity(tensor: torch.Tensor) -> Hashable:
    """Launches name allocations by their labels, which are never used again."""
    storage = tensor.untyped_storage()
    key: Hashable = runtime.ask("label", address=storage.data_ptr()) or StorageWeakRef(storage)
    return key


def _crosses(operator: Operator, args: tuple[Any, ...], result: object) -> bool:
    """Whether `result` is a copy from the GPU to the host, or from pageable memory to the GPU."""
    name, is_on_gpu = name_of(operator), getattr(result, "is_cuda", False)
    if name in ("_local_scalar_dense", "_to_copy") and args[0].is_cuda != is_on_gpu:
        return not args[0].is_pinned()
    return name == "lift_fresh" and is_on_gpu


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _configure_compiler() -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _RECOMPILATIONS


def _configure_inductor() -> None:
    """The emulator's times mean nothing, and the launches of a search would count as the function's."""
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.dynamic_scale_rblock = False
    torch._inductor.config.compile_threads = 1


class CardOps(GuardedOps):
    """Follows the data through torch's operators and the runtime's launches.

    With `has_one_device`, every tensor that the function makes is on the GPU, and still has `numpy()`. A `triton`
    candidate then behaves the same with and without the card.
    """

    def __init__(self, channel: Channel, has_one_device: bool) -> None:
        super().__init__("card", mapped_bytes=HUGE_BYTES)
        self._has_one_device = has_one_device
        torch_operators.checks_devices = not has_one_device
        self.flow = DataFlow(_identity)
        self.is_preparing = False
        self._channel = channel
        self._is_serving = False
        self._only_compiles = False
        self._dtypes: dict[Hashable, torch.dtype] = {}
        self._host_reads: list[object] | None = None
        self._stale_reads: Iterator[object] = iter(())
        self._watcher = _Watcher(self._watch)
        runtime.library().dsconform_watch(self._watcher)
        self._note_escapes()
        after_import("torch._dynamo", _configure_compiler)
        after_import("torch._inductor", _configure_inductor)

    def start(self, call: Call) -> None:
        self._dtypes = {name: own.dtype for name, own in (call.inputs | call.outputs).items()}
        self.flow.start(call)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """The harness listens only while it waits for an answer."""
        self._is_serving = True
        try:
            yield
        finally:
            self._is_serving = False

    @contextlib.contextmanager
    def reading(self, stale: Sequence[object] = ()) -> Iterator[list[object]]:
        """Gives what crosses between the GPU and pageable memory meanwhile. That gets the `stale` values, in order."""
        self._host_reads, self._stale_reads = [], iter(stale)
        try:
            yield self._host_reads
        finally:
            self._host_reads, self._stale_reads = None, iter(())

    def compile_only(self, launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        """Replaces Triton's benchmark. Nothing can be timed, but compiling rules out what the GPU has no room for."""
        self._only_compiles = True
        try:
            launch()
        finally:
            self._only_compiles = False
        return [1.0] * len(quantiles)

    def _note_escapes(self) -> None:
        """These methods hand a tensor's values to code that torch's dispatcher does not see."""

        def noting(name: str) -> Callable[..., Any]:
            method = getattr(torch.Tensor, name)

            @functools.wraps(method)
            def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if name == "numpy" and self._has_one_device and tensor.is_cuda:
                    owner = tensor
                    with unobserved():
                        tensor = view_on_cpu(owner)
                    vars(tensor.untyped_storage()).update(owner=owner)  # The array keeps the storage alive.
                if type(tensor) is torch.Tensor and (tensor.is_cpu or name == "tolist"):
                    self.flow.note_escape(tensor, is_writable=name != "tolist")
                return method(tensor, *args, **kwargs)

            return noted

        for name in ("tolist", "numpy", "__dlpack__"):
            setattr(torch.Tensor, name, noting(name))

    def _watch(self, event: bytes | None) -> bool:
        if event is None and self._only_compiles:
            return False
        try:
            if self._is_serving:
                self._tell(None if event is None else json.loads(event))
        except BaseException:  # It cannot pass through the runtime, and a lost fault would be a pass.
            traceback.print_exc()
            os._exit(1)
        return True

    def _tell(self, event: Message | None) -> None:
        if event is None:
            self._channel.send({"type": "emulating"})
            session.configure(**(self._channel.receive() or {})["settings"])
            return
        self._channel.send({"type": "emulated", "event": event, "preparing": self.is_preparing})
        self._channel.receive()
        if event["type"] == "launch":
            counters = event["counters"]
            operations = _WARP_THREADS * counters["float_instructions"] + counters["tensor_core_flops"]
            with unobserved():
                read = [own for label in counters["sectors_read_by_buffer"] for own in self._tensor(label)]
                sizes = counters["bytes_written_by_buffer"]
                written = [(own, size) for label, size in sizes.items() for own in self._tensor(label)]
                self.flow.note_launch(event["kernel"], operations, read, written)

    def _tensor(self, label: str) -> list[torch.Tensor]:
        """A flat view of an allocation, or nothing for a module's variable."""
        if (found := runtime.ask("locate", label=label)) is None:
            return []
        storage = torch._C._construct_storage_from_data_pointer(found[0], torch.device("cpu"), found[1])
        return [torch.empty(0, dtype=self._dtypes.get(label, torch.uint8), device="cpu").set_(storage)]

    def _run_custom(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Its body has launches and operators like any other wrapper.
        tensors = tensors_in(args, kwargs)
        if not tensors or any(type(own) not in (torch.Tensor, torch.nn.Parameter) or own.is_meta for own in tensors):
            return operator(*args, **kwargs)
        key = torch._C.DispatchKey.CUDA if any(own.is_cuda for own in tensors) else torch._C.DispatchKey.CPU
        with self:
            return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)

    def _run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            self._has_one_device
            and name_of(operator) in CONSTANTS
            and "device" in kwargs
            and not kwargs.get("pin_memory")
        ):
            kwargs = kwargs | ({"device": torch.device("cuda", 0)} if str(kwargs["device"]) == "cpu" else {})
        result = super()._run(operator, args, kwargs)
        if self._host_reads is not None and _crosses(operator, args, result):
            with unobserved():
                self._host_reads.append(_copied(result))
                result = _copied(next(self._stale_reads)) if length_hint(self._stale_reads) else result
        if not any(own.is_meta or own.layout != torch.strided for own in tensors_in(result, args)):
            for own in tensors_in(result):
                self._dtypes.setdefault(_identity(own), own.dtype)
            # On the GPU, its own counting would make the host wait.
            with unobserved():
                self.flow.note_operator(operator, *tree_map_only(torch.Tensor, view_on_cpu, (args, kwargs, result)))
        is_made = name_of(operator) == "lift_fresh" or not tensors_in(args, kwargs)
        if self._has_one_device and is_made and type(result) is torch.Tensor and result.is_cpu:
            # Compiled code passes its numbers as tensors without axes.
            is_number = result.dim() == 0 and result.dtype == torch.float64
            if not (is_number or result.is_pinned()):
                return self._run(torch.ops.aten._to_copy.default, (result,), {"device": torch.device("cuda", 0)})
        return result
