import torch
from torch import Tensor


@torch.compile(dynamic=True)
def run(
    x: Tensor, residual: Tensor, weight: Tensor, x_scale: float, residual_scale: float, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x.float() * x_scale + residual.float() * residual_scale
    return (total * (total.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(x.dtype), total.to(x.dtype)
