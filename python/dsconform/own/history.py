"""What went into the values of a storage, as far as that changes what a kernel may do with them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from dsconform.own import formats

# The judge allows the same bias for any more.
_KEPT_ROUNDINGS = 3


@dataclass(frozen=True)
class History:
    roundings: tuple[torch.dtype, ...] = ()
    """The latest few roundings to 16 bits, on the path that has the most."""
    narrow_types: frozenset[torch.dtype] = frozenset()
    """The types of 16 bits or fewer that went into it. With any, it may stand for an operand of tensor cores."""
    is_computed: bool = False
    """Whether floating-point arithmetic went into it."""
    is_softmax: bool = False
    """Whether it holds exponentials or their quotients, which have not been rounded to 16 bits."""

    @classmethod
    def of_given(cls, dtype: torch.dtype) -> "History":
        return cls(narrow_types=frozenset([dtype] if dtype.itemsize <= 2 and dtype != torch.bool else []))

    @classmethod
    def joined(cls, histories: Iterable["History"]) -> "History":
        parts = list(histories)
        return cls(
            max((own.roundings for own in parts), key=len, default=()),
            frozenset().union(*(own.narrow_types for own in parts)),
            any(own.is_computed for own in parts),
            any(own.is_softmax for own in parts),
        )

    def times(self, other: "History") -> "History":
        """Of a product, which has the biases of both factors."""
        roundings = (*self.roundings, *other.roundings)[-_KEPT_ROUNDINGS:]
        return replace(History.joined([self, other]), roundings=roundings)

    def rounded_to(self, dtype: torch.dtype) -> "History":
        return replace(self, roundings=(*self.roundings, dtype)[-_KEPT_ROUNDINGS:])

    def after(self, operator: str, dtype: torch.dtype, is_move: bool, is_step: bool) -> "History":
        """Of a result of type `dtype`. A step's result is decided, so earlier roundings cannot bias it."""
        is_softmax = operator in ("exp", "exp2") or (self.is_softmax and (is_move or operator in ("div", "mul")))
        return History(
            () if is_step else self.roundings,
            self.narrow_types,
            formats.is_float(dtype) and (self.is_computed or not (is_move or is_step)),
            is_softmax and dtype.itemsize > 2,
        )
