"""`fp16/add_norm` as an operation of your own: scale, residual add and RMSNorm."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def reference(
    x: Tensor, residual: Tensor, weight: Tensor, x_scale: float, residual_scale: float, epsilon: float
) -> dict[str, Tensor]:
    total = x_scale * x.float() + residual_scale * residual.float()
    out = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon) * weight
    return {"out": out.to(x.dtype), "residual_out": total.to(x.dtype)}


def case(tokens: int, hidden: int, dtype: torch.dtype, size: float = 1.0, x_scale: float = 1.0) -> dict[str, Any]:
    x, residual = (size * torch.randn(2, tokens, hidden)).to(dtype)
    weight = (1 + 0.3 * torch.randn(hidden)).to(dtype)
    return {"x": x, "residual": residual, "weight": weight, "x_scale": x_scale, "residual_scale": 1.0, "epsilon": 1e-6}


def inputs(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        yield "plain", case(5, 7168, dtype, x_scale=0.4)
    yield "odd-width", case(19, 2056, torch.bfloat16)
    yield "small-values", case(3, 2048, torch.bfloat16, size=2e-3)
