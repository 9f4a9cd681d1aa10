"""Quantises V4.1's KV entries or indexer keys, and writes them to their slots in a cache.

Parameters are filled by name: see `dsconform list v41/cache`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def power_of_two(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Each scale rounded up to a power of two, and its ue8m0 code."""
    exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
    return (exponents << 23).view(torch.float32), exponents.to(torch.uint8)


def e2m1_pairs(x: Tensor) -> Tensor:
    """The nearest codes, two to a byte with the first in the low half. A tie goes to the even code."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=x.device)
    below, above = (torch.bucketize(x.abs(), ties, right=right) for right in (False, True))
    codes = (torch.where(below % 2 == 0, below, above) + 8 * x.signbit()).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def run(entries: Tensor, slots: Tensor, cache: Tensor, layout: str, page_size: int) -> None:
    groups, slots = entries[slots >= 0].float().unflatten(1, (-1, 16 if layout == "fp4" else 32)), slots[slots >= 0]
    amax = groups.abs().amax(-1)
    if layout == "fp4":
        rounded = (amax / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        scales, scale_codes = rounded.float(), rounded.view(torch.uint8)
    elif layout == "fp8":
        scales, scale_codes = power_of_two(amax.clamp(min=1e-4) / 448)
    else:
        scales, scale_codes = power_of_two((amax / 6).clamp(min=2**-126))
    x = (groups / scales[..., None]).flatten(1)
    codes = x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8) if layout == "fp8" else e2m1_pairs(x)

    start = 0
    for record in [codes, scale_codes] if layout == "indexer" else [torch.cat([codes, scale_codes], 1)]:
        end = start + page_size * record.shape[1]
        cache[:, start:end].unflatten(1, (page_size, -1))[slots // page_size, slots % page_size] = record
        start = end
