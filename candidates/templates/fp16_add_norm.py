"""Scales, adds the residual, and normalises the sum before it is rounded.

Parameters are filled by name: see `dsconform list fp16/add_norm`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    x: Tensor, residual: Tensor, weight: Tensor, x_scale: float, residual_scale: float, epsilon: float
) -> dict[str, Tensor]:
    total = residual_scale * residual.float() + x_scale * x.float()
    out = weight * total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon)
    return {"out": out, "residual_out": total}
