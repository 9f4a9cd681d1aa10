"""Collapses V4's streams ahead of the final norm.

Parameters are filled by name: see `dsconform list hc/head`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    streams: Tensor, projection: Tensor, base: Tensor, alpha: Tensor, norm_epsilon: float, hc_epsilon: float
) -> Tensor:
    flat = streams.float().flatten(1)
    mixes = flat @ projection.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_epsilon)
    return (((alpha * mixes + base).sigmoid() + hc_epsilon)[..., None] * streams).sum(1)
