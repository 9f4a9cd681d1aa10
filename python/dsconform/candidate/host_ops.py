"""Watches the torch operators that a function runs on the CPU."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from dsconform import Unsupported, operators
from dsconform.candidate.data_flow import DataFlow
from dsconform.candidate.graph import Recording
from dsconform.candidate.memory import memory, untouched_zeros
from dsconform.operators import Operator, name_of, tensors_in

# An allocation from this size on is mapped, so that a launch does not copy it.
_MAPPED_BYTES = 16 << 20
# From this size on it is not poisoned, and no operator may sweep that much of a mostly untouched tensor.
HUGE_BYTES = 256 << 20
# While a call has such a tensor, the same goes for this much of any other.
_SWEPT_BYTES = 2 << 30
_WIDEST_BYTES = 8
_POISON = 0xFF


def _bytes(tensor: torch.Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


class GuardedOps(TorchDispatchMode):
    """Keeps a call with shape-only tensors or far pages from filling the machine's memory."""

    def __init__(self, device: str, mapped_bytes: int = _MAPPED_BYTES) -> None:
        super().__init__()
        self._device, self._mapped_bytes = device, mapped_bytes
        self.huge: set[int] = set()
        """The addresses of the call's storages that are mostly untouched."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would fall back to eager code, which is not the kernel."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would import its compiler to keep it out of here, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        dispatch = torch.compiler.disable(self._dispatch) if "torch._dynamo" in sys.modules else self._dispatch
        return dispatch(operator, args, kwargs or {})

    def _dispatch(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace != "aten":
            return self._run_custom(operator, args, kwargs)
        # In inference mode, composite operators such as `reshape` arrive whole.
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator.decompose(*args, **kwargs)
        return self._run(operator, args, kwargs)

    def _run_custom(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def _run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(operator)
        if name in operators.UNINITIALISED | operators.ZEROS and "out" not in kwargs:
            return self._allocate(operator, args, kwargs)
        if self.huge and not operators.touches_no_element(operator):
            self._refuse_sweep(operator, args, kwargs)
        return operator(*args, **kwargs)

    def _allocate(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_meta = str(kwargs.get("device")) == "meta" or any(own.is_meta for own in tensors_in(args))
        shape = next((own for own in args if isinstance(own, list | tuple)), None)
        if is_meta or math.prod(args[0].shape if shape is None else shape) * _WIDEST_BYTES < self._mapped_bytes:
            return operator(*args, **kwargs)
        planned = operator(*args, **kwargs | {"device": torch.device("meta"), "pin_memory": None})
        if (size := planned.untyped_storage().nbytes()) < self._mapped_bytes:
            return operator(*args, **kwargs)
        asked = torch.device(kwargs.get("device") or getattr(args[0], "device", "cpu"))
        storage = untouched_zeros(size, "cpu" if self._device == "card" and asked.type == "cpu" else self._device)
        storage = storage.untyped_storage()
        if self.huge and size >= HUGE_BYTES:
            self.huge.add(storage.data_ptr())
        return torch.empty(0, dtype=planned.dtype, device=storage.device).set_(
            storage, 0, planned.shape, planned.stride()
        )

    def _refuse_sweep(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, swept = name_of(operator), tensors_in(args, kwargs)
        # torch selects along the second axis from a contiguous copy.
        is_copied = name == "index_select" and args[1] % args[0].dim() == 1 and not args[0].is_contiguous()
        if (name in operators.GATHERS and not is_copied) or (
            name in operators.SCATTERS and operator._schema.is_mutable
        ):
            swept = swept[1:]
        if name in ("ones", "full", "new_ones", "new_full"):
            swept = [operator(*args, **kwargs | {"device": torch.device("meta")})]
        for tensor in swept:
            is_huge = not tensor.is_meta and tensor.untyped_storage().data_ptr() in self.huge
            if _bytes(tensor) >= (HUGE_BYTES if is_huge else _SWEPT_BYTES):
                raise Unsupported(
                    f"its `{name}` would touch a whole tensor of serving size, which only a GPU has room for"
                )


class EmulatedOps(GuardedOps):
    """Watches a wrapper whose launches go to the emulator. `torch.empty` holds NaN, so a use of it fails."""

    def __init__(self) -> None:
        super().__init__("emulator")
        self.flow = DataFlow()
        self._recording: Recording | None = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Recording]:
        self._recording = Recording()
        try:
            yield self._recording
        finally:
            self._recording = None

    def launch(self, run: Callable[[], None]) -> None:
        """Runs a launch, whose own operators are not the wrapper's."""

        def unwatched() -> None:
            with no_dispatch(), torch._C.DisableTorchFunction():
                run()

        if self._recording is not None:
            self._recording.add_launch(unwatched)
        unwatched()

    def _run_custom(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Its body has launches and operators like any other wrapper.
        with self:
            return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)

    def _run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super()._run(operator, args, kwargs)
        if any(own.is_meta or own.layout != torch.strided for own in tensors_in(result, args)):
            return result
        if name_of(operator) in operators.UNINITIALISED:
            storage = result.untyped_storage()
            if 0 < storage.nbytes() < HUGE_BYTES:
                memory(storage.data_ptr(), storage.nbytes())[:] = bytes([_POISON]) * storage.nbytes()
        self.flow.note_operator(operator, args, kwargs, result)
        if self._recording is not None:
            self._recording.add_operator(operator, args, kwargs, result)
        return result
