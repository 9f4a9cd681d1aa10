"""V4.1's hyper-connection write, and then the next sublayer's late read of its result as rounded.

Parameters are filled by name: see `dsconform list hc/late_post_pre`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def coefficients(
    streams: Tensor, projection: Tensor, base: Tensor, alpha: Tensor, norm_epsilon: float, epsilon: float, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`pre` for the next sublayer, and `post` and `comb` for this one."""
    n, flat = streams.shape[1], streams.flatten(1)
    factor = torch.rsqrt(flat.square().mean(1, keepdim=True) + norm_epsilon)
    mixes = (factor * (flat @ projection.T)).split([n, n, n * n], -1)
    pre, post, comb = (a * m + b for a, m, b in zip(alpha, mixes, base.split([n, n, n * n]), strict=True))
    comb = comb.unflatten(-1, (n, n)).softmax(-1) + epsilon
    for step in range(2 * steps - 1):  # Columns first, and last.
        comb = comb / (comb.sum(-1 if step % 2 else -2, keepdim=True) + epsilon)
    return pre.sigmoid() + epsilon, 2 * post.sigmoid(), comb


def run(
    streams: Tensor,
    update: Tensor,
    post: Tensor,
    comb: Tensor,
    earlier_pre: Tensor,
    projection: Tensor,
    base: Tensor,
    alpha: Tensor,
    norm_epsilon: float,
    hc_epsilon: float,
    iterations: int,
) -> dict[str, Tensor]:
    mixed = post[..., None] * update[:, None] + torch.einsum("tij,tih->tjh", comb, streams.float())
    x = mixed.to(streams.dtype).float()
    own = coefficients(x, projection, base, alpha, norm_epsilon, hc_epsilon, iterations)
    outputs = {"streams_out": x, "out": (earlier_pre[..., None] * x).sum(1)}
    return outputs | dict(zip(("next_pre", "next_post", "next_comb"), own, strict=True))
