"""Holds two outputs to the same side of a tie that decides both, as a power-of-two scale's does its group's codes."""

import math

import torch
from torch import Tensor

from dsconform.own import formats
from dsconform.own.reference import Output

# In a smaller group, the codes' own ties could line up with the scale's by chance.
_LEAST_TELLING = 8


def _groups(scales: torch.Size, codes: torch.Size) -> Tensor | None:
    """For each of the codes, the flat index of its scale. Each axis of the scales divides that of the codes evenly."""
    sizes = [*scales, *[1] * (len(codes) - len(scales))]
    fits = len(sizes) == len(codes) and all(0 < own <= other for own, other in zip(sizes, codes, strict=True))
    if not fits or math.prod(sizes) * _LEAST_TELLING > math.prod(codes):
        return None
    groups = torch.zeros((), dtype=torch.long)
    for size, extent in zip(sizes, codes, strict=True):
        groups = groups[..., None] * size + torch.arange(extent) // -(-extent // size)
    return groups


def _lanes(output: Output) -> Tensor:
    return formats.finite(torch.stack([own.double() for own in (output.exact, *output.tipped)]))


def _span(lanes: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    return lanes.where(chosen, math.inf).amin(0), lanes.where(chosen, -math.inf).amax(0)


def contradictions(
    scales: Output, got_scales: Tensor, codes: Output, got_codes: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The codes of groups that do not fit the side that the kernel's scale took, and values that would."""
    groups = _groups(got_scales.shape, got_codes.shape)
    if groups is None or not (scales.tipped and codes.tipped) or codes.errors is not None:
        return None
    options = _lanes(scales).reshape(-1, got_scales.numel())
    if not (spread := options.amax(0) - options.amin(0)).any():
        return None
    is_taken = ((options - got_scales.double().flatten()).abs() < spread / 4)[:, groups]
    lanes, got = _lanes(codes), got_codes.double()
    (low, high), (other_low, other_high) = _span(lanes, is_taken), _span(lanes, ~is_taken)
    is_telling = is_taken.any(0) & ((high < other_low) | (low > other_high))
    is_off = is_telling & ((got < low) | (got > high))
    size, telling, off = (
        torch.bincount(groups.flatten(), own.flatten().double())[groups]
        for own in (torch.ones_like(is_off), is_telling, is_off)
    )
    return is_off & (telling >= _LEAST_TELLING) & (2 * telling >= size) & (2 * off > telling), low
