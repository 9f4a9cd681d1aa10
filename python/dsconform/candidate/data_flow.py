"""Follows data from a call's inputs to its outputs, to tell whether those come from the launches or from the host.

Each storage has an origin, which operators and launches hand on. docs/protocol.md states the rules.
"""

import functools
import operator as python_operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._mode_utils import no_dispatch

from dsconform import operators
from dsconform.candidate.call import Call
from dsconform.operators import Operator, mutated_by, name_of, tensors_in

_MOVES = {"_to_copy", "copy", "clone", "cat", "stack", "repeat", "constant_pad_nd"}
# Selecting among values is not arithmetic, although the host still produces the result.
_CHOICES = operators.GATHERS | {"index_put", "_index_put_impl", "index_copy", "index_fill", "scatter", "flip", "roll"}
_CHOICES |= {"where", "masked_fill", "nan_to_num", "clamp", "clamp_min", "clamp_max", "neg"}
# For a GEMM, the index of its left matrix among the arguments.
_GEMMS = {"mm": 0, "bmm": 0, "mv": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
# The operations that code outside torch is taken to spend on each value that it is given.
_UNSEEN_OPERATIONS = 4
_MAX_COMPARED = 1 << 26


@dataclass(frozen=True)
class _Step:
    name: str
    operations: int


@dataclass(frozen=True)
class _Origin:
    """What a storage's content comes from. Each set of steps has a bit for each of the call's steps."""

    has_input: bool = False
    has_values: bool = False
    """Whether it comes from an input that is not indices or lengths."""
    launches: int = 0
    host: int = 0
    bypass: int = 0
    """The host's steps with no launch before or after them."""
    host_elements: int = 0
    """How many of its elements those steps alone have made."""

    def __or__(self, other: "_Origin") -> "_Origin":
        sets = self.launches | other.launches, self.host | other.host, self.bypass | other.bypass
        return _Origin(self.has_input or other.has_input, self.has_values or other.has_values, *sets)


def _union(origins: list[_Origin]) -> _Origin:
    return functools.reduce(python_operator.or_, origins, _Origin())


def _storage(tensor: torch.Tensor) -> Hashable:
    key: Hashable = StorageWeakRef(tensor.untyped_storage())
    return key


def _live_elements(tensor: torch.Tensor) -> int:
    """Work on zeros and padding is not counted: a kernel rightly skips the empty splits that its wrapper sweeps."""
    if tensor.numel() > _MAX_COMPARED:
        return int(tensor.numel())
    return int(tensor.float().nan_to_num(0.0, 0.0, 0.0).count_nonzero())


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    if not left.numel() == right.numel() <= _MAX_COMPARED:
        return False
    return bool(left.flatten().double().nan_to_num().equal(right.flatten().to(left.dtype).double().nan_to_num()))


def _quantizes(target: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    """A cast to FP8 is all the arithmetic that some cache writers do."""
    is_fp8 = target.is_floating_point() and target.element_size() == 1
    return is_fp8 and any(own.is_floating_point() and own.element_size() > 1 for own in operands)


class DataFlow:
    """The origins within one call. `key` tells which tensors share their memory."""

    def __init__(self, key: Callable[[torch.Tensor], Hashable] = _storage) -> None:
        self._key = key
        self._origins: dict[Hashable, _Origin] = {}
        self._steps: list[_Step] = []
        self._sizes: dict[Hashable, int] = {}
        self._escaped = _Origin()
        """The origin of all the values that have left torch."""
        self._exposed: set[Hashable] = set()
        """The storages that code outside torch can write."""
        self._has_launched = False

    def start(self, call: Call) -> None:
        self._steps, self._escaped, self._exposed, self._has_launched = [], _Origin(), set(), False
        self._sizes = {self._key(own): own.numel() * own.element_size() for own in call.outputs.values()}
        self._origins = {
            self._key(own): _Origin(has_input=True, has_values=own.is_floating_point() or own.dtype == torch.uint8)
            for own in call.inputs.values()
        }

    def _origin(self, tensor: torch.Tensor) -> _Origin:
        origin = self._origins.get(key := self._key(tensor), _Origin())
        if key in self._exposed:
            return replace(origin | self._escaped, host_elements=origin.host_elements)
        return origin

    def _add_step(self, name: str, operations: int) -> int:
        self._steps.append(_Step(name, operations))
        return 1 << len(self._steps) - 1

    def _after_host(self, origin: _Origin, name: str, operations: int) -> _Origin:
        step = self._add_step(name, operations)
        return origin | _Origin(host=step, bypass=0 if origin.launches else step)

    def note_escape(self, tensor: torch.Tensor, is_writable: bool) -> None:
        """Whatever enters torch from now on may have been computed from `tensor`."""
        origin = self._origin(tensor)
        if origin.has_input:
            operations = _UNSEEN_OPERATIONS * tensor.numel() if origin.has_values and not origin.launches else 0
            self._escaped |= self._after_host(origin, "code outside torch", operations)
        if is_writable:
            self._exposed.add(self._key(tensor))

    def _operations(self, operator: Operator, args: tuple[Any, ...], result: torch.Tensor) -> int:
        """The floating-point arithmetic on the inputs' values, except scaling by a scalar."""
        name, operands = name_of(operator), tensors_in(args)
        values = [own for own in operands if own.is_floating_point() and self._origin(own).has_values]
        is_scaling = name in ("mul", "div") and sum(own.numel() > 1 for own in operands) < 2
        if not values or name in _CHOICES or is_scaling or result.dtype == torch.bool:
            return 0
        if name in _GEMMS:
            return _live_elements(result) * int(args[_GEMMS[name]].shape[-1])
        if "attention" in name:
            return _live_elements(args[0]) * int(args[1].shape[-2])
        return _live_elements(result) if torch.Tag.pointwise in operator.tags else max(map(_live_elements, values))

    def note_operator(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name, mutated = name_of(operator), mutated_by(operator, args, kwargs)
        if name == "lift_fresh" and result.numel() > 1:
            self._origins[self._key(result)] = replace(self._escaped, host_elements=result.numel())
        if name == "_local_scalar_dense":
            self.note_escape(args[0], is_writable=False)
        if operators.touches_no_element(operator) or not (targets := mutated or tensors_in(result)):
            return
        is_overwrite = name in operators.CONSTANTS or name == "copy"
        operands = tensors_in(args[is_overwrite:], [own for key, own in kwargs.items() if key != "out"])
        origins = [self._origin(own) for own in operands]
        origin = _union(origins)
        is_move = name in _MOVES and not _quantizes(targets[0], operands)
        if not is_move and origin.has_input:
            origin = self._after_host(origin, name, self._operations(operator, args, targets[0]))
        carried = sum(
            min(own.host_elements, operand.numel())
            for operand, own in zip(operands, origins, strict=True)
            if is_move or own.launches
        )
        for target in targets:
            elements = target.numel() if origin.bypass and not origin.launches and not is_move else carried
            key, own, whole = self._key(target), origin, target.untyped_storage().nbytes()
            if mutated and target.numel() * target.element_size() < self._sizes.get(key, whole):
                before = self._origin(target)
                own, elements = origin | before, before.host_elements + (elements if is_overwrite else 0)
            self._origins[key] = replace(own, host_elements=elements)

    def note_launch(
        self, entry: str, operations: int, read: list[torch.Tensor], written: list[tuple[torch.Tensor, int]]
    ) -> None:
        """`written` has each tensor with the number of its bytes that the launch wrote."""
        self._has_launched = True
        sources = [(own, self._origin(own)) for own in read]
        origin = replace(_union([own for _, own in sources]), bypass=0)
        if read and not (origin.has_input or origin.launches):
            return  # It knows nothing of the call, so it can only hand on what the host made.
        origin |= _Origin(launches=self._add_step(entry, operations))
        for target, size in written:
            before = self._origin(target)
            # A launch that only copies the host's result does not make it its own.
            others = (own for own in sources if self._key(own[0]) != self._key(target))
            made = (own for own in others if not operations and own[1].host_elements)
            if copied := next((own for source, own in made if _are_equal(target, source)), None):
                self._origins[self._key(target)] = copied
                continue
            left = max(0, before.host_elements - size // target.element_size())
            kept = before if left or not before.host_elements else replace(before, bypass=0)
            self._origins[self._key(target)] = replace(origin | kept, host_elements=left)

    def _among(self, steps: int) -> list[_Step]:
        return [step for index, step in enumerate(self._steps) if steps >> index & 1]

    def _objection(self, output: torch.Tensor) -> str | None:
        origin = self._origin(output)
        launches, host, bypass = (self._among(own) for own in (origin.launches, origin.host, origin.bypass))
        on_device, on_host, beside = (sum(step.operations for step in own) for own in (launches, host, bypass))
        heaviest = sorted(bypass or host, key=lambda step: -step.operations)
        names = ", ".join(list(dict.fromkeys(step.name for step in heaviest))[:3])
        if not launches and not host:
            return None if origin.has_input and self._has_launched else "no launch computed it from the inputs"
        if not launches or 2 * origin.host_elements > output.numel() or beside > output.numel():
            return f"the host computed it ({names})"
        if on_host > on_device:
            return f"the host did {on_host} floating-point operations for it ({names}), and the launches {on_device}"
        return None

    def uncredited(self, call: Call) -> dict[str, str]:
        """For each output that does not come from the launches, the reason."""
        with no_dispatch():
            objections = {name: self._objection(call.tail(name, output)) for name, output in call.outputs.items()}
        return {name: objection for name, objection in objections.items() if objection}
