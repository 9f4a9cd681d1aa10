"""The orthonormal Hadamard transform of each row, and its round trip through FP4.

Parameters are filled by name: see `dsconform list indexer/hadamard`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def through_fp4(x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, 32))
    least = groups.abs().amax(-1, keepdim=True).clamp(min=6 * 2.0**-126) * (1 / 6)
    scales = ((least.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
    sizes = (groups / scales).abs()
    step = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return (((groups / scales) / step).round() * step * scales).flatten(-2)


def run(x: Tensor, out: Tensor, rounded: Tensor | None, width: int) -> None:
    y = x.float()
    for level in range(width.bit_length() - 1):
        a, b = y.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        y = torch.stack([a + b, a - b], -2).flatten(-3)
    out.copy_(y * width**-0.5)
    if rounded is not None:
        rounded.copy_(through_fp4(out.float()))
