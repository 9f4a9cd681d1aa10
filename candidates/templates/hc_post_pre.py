"""V4's hyper-connection write, and then the next read of its result as rounded.

Parameters are filled by name: see `dsconform list hc/post_pre`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def read(
    streams: Tensor, factor: Tensor, projection: Tensor, base: Tensor, alpha: Tensor, epsilon: float, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sublayer's input, `post` and `comb`."""
    n = streams.shape[1]
    mixes = (factor[:, None] * (streams.flatten(1) @ projection.T)).split([n, n, n * n], -1)
    pre, post, comb = (a * m + b for a, m, b in zip(alpha, mixes, base.split([n, n, n * n]), strict=True))
    comb = comb.unflatten(-1, (n, n)).softmax(-1) + epsilon
    for step in range(2 * iterations - 1):  # Columns first, and last.
        comb = comb / (comb.sum(-1 if step % 2 else -2, keepdim=True) + epsilon)
    return ((pre.sigmoid() + epsilon)[..., None] * streams).sum(1), 2 * post.sigmoid(), comb


def run(
    streams: Tensor,
    update: Tensor,
    post: Tensor,
    comb: Tensor,
    projection: Tensor,
    base: Tensor,
    alpha: Tensor,
    norm_epsilon: float,
    hc_epsilon: float,
    iterations: int,
) -> dict[str, Tensor]:
    mixed = post[..., None] * update[:, None] + torch.einsum("tij,tih->tjh", comb, streams.float())
    rounded = mixed.to(streams.dtype).float()
    factor = torch.rsqrt(rounded.square().mean((1, 2)) + norm_epsilon)
    out, next_post, next_comb = read(rounded, factor, projection, base, alpha, hc_epsilon, iterations)
    return {"streams_out": rounded, "out": out, "next_post": next_post, "next_comb": next_comb}
