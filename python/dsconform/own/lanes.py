"""The versions of each tensor that the passes compute side by side, called lanes.

The reference keeps its own tensors, in its own types, so that it sees the dtypes, strides and aliases that it expects.
Behind each storage is a shadow with one copy for each lane:

- `EXACT` is float64 without error. The reference's own tensor holds its rounding.
- A replica, numbered from 1, has random error. It takes every discrete decision as the exact lane does.
- A tipped lane, numbered from -1 down, has no random error. Where that error could tip a decision, such as an FP8 code
  or a comparison, each tipped lane decides one way or the other.

A shadow leaves out the lanes that equal the exact one.
"""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dsconform.own import formats
from dsconform.own.history import History

EXACT = 0
TIPPED = range(-1, -9, -1)
# The standard deviations that a value may move, by the number of replicas. The judge allows a score slightly more.
REACH = {16: 5.0, 8: 7.0}

Values = dict[int, Tensor]
"""A tensor in each lane."""


@dataclass(eq=False)
class Shadow:
    dtype: torch.dtype | None
    """The continuous type that the storage holds. With None the lanes are bytes, and the storage is the exact lane."""
    history: History
    lanes: Values = field(default_factory=dict)
    was_read: bool = False
    was_written: bool = False


def _whole(tensor: Tensor) -> Tensor:
    """All bytes of its storage."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _typed(data: Tensor, dtype: torch.dtype) -> Tensor:
    size = dtype.itemsize // data.element_size()
    return data[: len(data) // size * size].view(dtype)


def _placed(data: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """The elements of a lane's `data` that lie where those of `like` do."""
    if like.numel() == 0:
        return torch.empty(like.shape, dtype=dtype)
    view = _typed(data, dtype).as_strided(like.shape, like.stride(), like.storage_offset())
    view = view.conj() if like.is_conj() else view
    return torch._neg_view(view) if like.is_neg() else view


def _are_same(a: Tensor, b: Tensor) -> bool:
    if not formats.is_float(a.dtype):
        return bool(torch.equal(a, b))
    a, b = (own.to(formats.widest(own.dtype)) for own in (a, b))
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


class Lanes:
    """The shadows of one run of the reference."""

    def __init__(self, replicas: int, generator: torch.Generator) -> None:
        self.replicas = range(1, replicas + 1)
        self.peak_bytes = 0
        """The most that one lane of the computed tensors has taken."""
        self._live_bytes = 0
        self._generator = generator
        self._decisions = 0
        self._shadows: weakref.WeakKeyDictionary[object, Shadow] = weakref.WeakKeyDictionary()

    def shadow(self, tensor: Tensor) -> Shadow:
        """A storage that is new here, such as an input or a module's weight, is exact as it is."""
        storage, dtype = tensor.untyped_storage(), formats.real_part(tensor.dtype)
        shadow = self._shadows.get(storage)
        if shadow is None:
            shadow = Shadow(dtype if formats.is_continuous(dtype) else None, History.of_given(dtype))
            self._shadows[storage] = shadow
        if shadow.dtype is not None:
            self._cover(shadow, shadow.dtype, tensor)
            if shadow.dtype != dtype:
                self._turn_into_bytes(shadow, shadow.dtype, tensor)
        return shadow

    def _cover(self, shadow: Shadow, dtype: torch.dtype, tensor: Tensor) -> None:
        """Extends the lanes to the whole storage, which is new or has been resized."""
        known = len(shadow.lanes.get(EXACT, ()))
        if EXACT not in shadow.lanes or known < tensor.untyped_storage().nbytes() // dtype.itemsize:
            rest = _typed(_whole(tensor), dtype)[known:].to(torch.float64, copy=True)
            shadow.lanes = {lane: torch.cat([data, rest]) for lane, data in shadow.lanes.items()} or {EXACT: rest}

    def _turn_into_bytes(self, shadow: Shadow, dtype: torch.dtype, tensor: Tensor) -> None:
        """The reference reads the bits of these floats, so from here on they are really rounded."""
        values, shadow.lanes, shadow.dtype = shadow.lanes, {}, None
        stored = values[EXACT].to(dtype)
        for lane, tipped in self.tipped(values).items():
            tipped = tipped.to(dtype)
            differs = (tipped != stored) & ~stored.isnan()
            if differs.any():
                shadow.lanes[lane] = _whole(tensor).clone()
                _typed(shadow.lanes[lane], dtype)[differs] = tipped[differs]

    def read(self, tensor: Tensor) -> Values:
        """Views of `tensor` in its lanes, with floats as float64."""
        shadow, wide = self.shadow(tensor), formats.widest(tensor.dtype)
        shadow.was_read = True
        if shadow.dtype is not None:
            return {lane: _placed(data, tensor, wide) for lane, data in shadow.lanes.items()}
        stored = {lane: _placed(data, tensor, tensor.dtype) for lane, data in shadow.lanes.items()}
        return {lane: own.to(wide) for lane, own in ({EXACT: tensor.detach()} | stored).items()}

    def write(self, tensor: Tensor, values: Values) -> Shadow:
        """Stores `values` in `tensor` and in its lanes."""
        shadow, exact = self.shadow(tensor), values[EXACT]
        if tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes():
            shadow.lanes = {lane: data for lane, data in shadow.lanes.items() if lane in values}
        if shadow.dtype is None:
            values = {lane: own.to(tensor.dtype) for lane, own in values.items() if lane in TIPPED}
            exact = exact.to(tensor.dtype)
        elif not shadow.was_written:
            self._count(tensor, shadow.lanes[EXACT].nbytes)
        base, dtype = (_whole(tensor), tensor.dtype) if shadow.dtype is None else (shadow.lanes[EXACT], exact.dtype)
        for lane in values.keys() - shadow.lanes.keys():
            if lane > EXACT or not _are_same(values[lane], exact):
                shadow.lanes[lane] = base.clone()
        for lane, data in shadow.lanes.items():
            _placed(data, tensor, dtype).copy_(values.get(lane, exact))
        tensor.copy_(exact)
        shadow.was_written = True
        return shadow

    def _count(self, tensor: Tensor, size: int) -> None:
        def release() -> None:
            self._live_bytes -= size

        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        weakref.finalize(tensor.untyped_storage(), release)

    def tipped(self, values: Values) -> Values:
        """The tipped lanes of the input of a decision, each pushed up or down as far as the replicas' error reaches.

        The directions are columns of a Hadamard matrix, so neighbours meet in all four combinations.
        """
        exact = values[EXACT]
        if not any(lane > EXACT for lane in values) or exact.is_complex():
            return {lane: own for lane, own in values.items() if lane in TIPPED}
        variance = sum(formats.finite(values.get(lane, exact) - exact).square_() for lane in self.replicas)
        reach = REACH[len(self.replicas)] * (variance / len(self.replicas)) ** 0.5
        reach *= 2 * torch.randint(2, exact.shape, generator=self._generator) - 1
        self._decisions += 1
        columns = 1 + (torch.arange(exact.numel()).view(exact.shape) + self._decisions) % (len(TIPPED) - 1)
        signs = torch.tensor([[(-1.0) ** (row & own).bit_count() for own in range(8)] for row in range(8)])
        return {lane: values.get(lane, exact) + reach * signs[row][columns] for row, lane in enumerate(TIPPED)}

    def errors(self, values: Values) -> Tensor:
        """Each replica's error as float32, with that of a tipped lane added. It is 0 where it is not finite."""
        exact = formats.as_real(values[EXACT]).double()
        errors = torch.zeros(len(self.replicas), *exact.shape, dtype=torch.float32)
        for index, replica in enumerate(self.replicas):
            for lane in values.keys() & {replica, TIPPED[index % len(TIPPED)]}:
                errors[index] += formats.finite((formats.as_real(values[lane]) - exact).float())
        return errors
