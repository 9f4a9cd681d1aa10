"""Scales, adds the residual, and normalises the sum before it is rounded. One program takes a token.

`run` is the usual wrapper. Its parameters are filled by name, and `dsconform list fp16/add_norm` shows them all.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    residual_out: tl.tensor,
    strides: tl.tuple,
    hidden: int,
    x_scale: float,
    residual_scale: float,
    epsilon: float,
    BLOCK: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = channel < hidden
    total = x_scale * tl.load(x + token * strides[0] + channel, inside, 0.0).to(tl.float32)
    total += residual_scale * tl.load(residual + token * strides[1] + channel, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(total * total) / hidden + epsilon)
    tl.store(out + token * strides[2] + channel, total * factor * tl.load(weight + channel, inside), inside)
    tl.store(residual_out + token * strides[3] + channel, total, inside)


def run(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    out: Tensor,
    residual_out: Tensor,
    x_scale: float,
    residual_scale: float,
    epsilon: float,
) -> None:
    tokens, hidden = x.shape
    strides = tuple(tensor.stride(0) for tensor in (x, residual, out, residual_out))
    block = triton.next_power_of_2(hidden)
    add_norm[tokens,](x, residual, weight, out, residual_out, strides, hidden, x_scale, residual_scale, epsilon, block)
