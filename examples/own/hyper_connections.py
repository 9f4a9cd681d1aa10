"""`hc/pre` as an operation of your own: V4's hyper-connection coefficients, and the sublayer's input."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def reference(
    streams: Tensor,
    projection: Tensor,
    base: Tensor,
    alpha: Tensor,
    norm_epsilon: float,
    hc_epsilon: float,
    iterations: int,
) -> dict[str, Tensor]:
    n, flat = streams.shape[1], streams.float().flatten(1)
    mixes = flat @ projection.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_epsilon)
    logits = mixes * torch.cat([alpha[0].expand(n), alpha[1].expand(n), alpha[2].expand(n * n)]) + base
    pre, post, comb = logits.split([n, n, n * n], -1)
    comb = comb.unflatten(-1, (n, n)).softmax(-1) + hc_epsilon
    for step in range(2 * iterations - 1):  # Columns first, and last.
        comb = comb / (comb.sum(-1 if step % 2 else -2, keepdim=True) + hc_epsilon)
    out = ((pre.sigmoid() + hc_epsilon)[..., None] * streams).sum(1)
    return {"out": out.to(streams.dtype), "post": 2 * post.sigmoid(), "comb": comb}


def case(hidden: int, dtype: torch.dtype, spread: float = 1.0, size: float = 1.0, **settings: float) -> dict[str, Any]:
    return {
        "streams": (size * torch.randn(5, 4, hidden)).to(dtype),
        "projection": torch.randn(24, 4 * hidden) / (4 * hidden) ** 0.5,
        "base": spread * torch.randn(24),
        "alpha": spread * (0.3 + torch.rand(3)),
        "norm_factor": None,  # The kernel can also be handed this.
        "norm_epsilon": 1e-6,
        "hc_epsilon": 1e-6,
        "iterations": 20,
    } | settings


def inputs(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", case(4096, torch.bfloat16)
    yield "plain", case(512, torch.float32)
    yield "wide-logits", case(512, torch.bfloat16, spread=4.0)
    yield "unequal-epsilons", case(512, torch.bfloat16, size=0.05, norm_epsilon=1e-3, hc_epsilon=2e-2)
