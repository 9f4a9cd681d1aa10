"""Decides how each element of an output is judged."""

import functools

import torch
from torch import Tensor

from dsconform.own import formats
from dsconform.own.reference import Output

BUDGET, EQUAL, UNJUDGED = range(3)


def _steps(output: Output, values: Tensor) -> Tensor:
    """How far `values` lie from a discrete output's exact ones. A byte may be part of a wider number, so it wraps."""
    if output.stored.dtype == torch.uint8:
        return (values - output.stored).view(torch.int8).double()
    is_float = formats.is_float(output.stored.dtype)
    return values.double() - output.exact if is_float else (values.long() - output.exact.long()).double()


def leeway(output: Output) -> tuple[Tensor, Tensor]:
    """How far below and above its exact value a tipped decision takes each element of a discrete output."""
    low = high = torch.zeros(output.exact.shape, dtype=torch.float64)
    for tipped in output.tipped:
        steps = formats.finite(_steps(output, tipped))
        low, high = torch.minimum(low, steps), torch.maximum(high, steps)
    return low, high


def is_masked_at_tie(output: Output) -> Tensor:
    """The elements of a continuous output that a tipped decision turns finite, or not finite."""
    flips = (tipped.isfinite() != output.exact.isfinite() for tipped in output.tipped)
    return functools.reduce(torch.logical_or, flips, torch.zeros(output.exact.shape, dtype=torch.bool))


def is_mostly_leeway(output: Output) -> bool:
    """Whether ties leave an output as much room as its values take. The judge tests the noise of a continuous one."""
    if output.errors is not None:
        return bool(is_masked_at_tie(output).sum() > output.exact.isfinite().sum() / 2)
    low, high = leeway(output)
    values = formats.finite(output.exact.double()).masked_fill(formats.is_unwritten(output.exact), 0)
    room = (high - low).square().sum()
    return bool(room > 0 and room >= values.square().sum())


def is_mostly_exact(output: Output, rules: Tensor) -> bool:
    """Whether fewer of the numbers that the reference wrote have a budget than must be equal."""
    before = 0 if output.initial is None else output.initial.double()
    is_written = output.exact.isfinite() & (output.exact != before)
    return bool((is_written & (rules == EQUAL)).sum() > (rules == BUDGET).sum())


def expected(output: Output, got: Tensor) -> Tensor:
    """The stored result, with the kernel's value wherever a tie makes that equally right."""
    if output.errors is not None or not output.tipped:
        return output.stored
    low, high = leeway(output)
    steps = _steps(output, got)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.itemsize]
    return torch.where((low <= steps) & (steps <= high), got.view(bits), output.stored.view(bits)).view(got.dtype)


def rules(output: Output, got: Tensor, has_escapes: bool) -> Tensor:
    """`BUDGET`, `EQUAL` or `UNJUDGED` for each element."""
    if output.errors is None:
        return torch.where(formats.is_unwritten(output.exact), UNJUDGED, EQUAL).to(torch.uint8)
    is_exact = (output.errors == 0).all(0) & formats.holds(output.stored.dtype, output.exact)
    if output.has_replicas or has_escapes:
        # Arithmetic went into some elements, so only those that an update left alone are known to be copies.
        is_exact &= torch.tensor(False) if output.initial is None else output.initial.double() == output.exact
    rule = torch.where(is_exact | output.exact.isnan(), EQUAL, BUDGET)
    is_tipped = is_masked_at_tie(output) & (got.isfinite() != output.exact.isfinite())
    is_tipped &= ~got.isnan() | torch.stack([own.isnan() for own in (output.exact, *output.tipped)]).any(0)
    return rule.masked_fill(formats.is_unwritten(output.exact) | is_tipped, UNJUDGED).to(torch.uint8)
