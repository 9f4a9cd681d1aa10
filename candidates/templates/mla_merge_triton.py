"""Merges split-KV attention outputs by their log-sum-exps. One program takes one head of one token.

`run` is the usual wrapper. Its parameters are filled by name, and `dsconform list mla/merge` shows them all.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def merge(
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    part_stride: int,
    out_stride: int,
    part_count: int,
    width: int,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, part, channel = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, WIDTH)
    part_row = part.to(tl.int64) * tl.num_programs(0) + row
    own_lse = tl.load(part_lse + part_row, part < part_count, -float("inf"))
    has_keys = own_lse > -float("inf")  # Other parts may hold anything.
    top = tl.max(own_lse)
    weights = tl.where(has_keys, tl.exp(own_lse - top), 0.0)
    values = tl.load(parts + part_row[:, None] * part_stride + channel, has_keys[:, None] & (channel < width), 0.0)
    total = tl.sum(weights)
    tl.store(
        out + row * out_stride + channel,
        tl.sum(weights[:, None] * values, 0) / tl.maximum(total, 1e-30),
        channel < width,
    )
    tl.store(lse + row, top + tl.log(total))


def run(parts: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor) -> None:
    part_count, tokens, heads, width = parts.shape
    tile = triton.next_power_of_2(part_count), triton.next_power_of_2(width)
    merge[tokens * heads,](parts, part_lse, out, lse, parts.stride(2), out.stride(1), part_count, width, *tile)
