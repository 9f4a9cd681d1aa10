"""Flash attention in Triton. The probabilities go from one GEMM's accumulator straight to the next's operand."""

from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl

from oracle.answers import attention
from oracle.arrays import BF16, F16, DType, Random
from oracle.case import Case
from oracle.cases.matmul import load_tile
from oracle.triton_compiler import Triton


@triton.jit
def causal_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * QUERIES
    rows, channels = first + tl.arange(0, QUERIES), tl.arange(0, WIDTH)
    queries = load_tile(q, rows, channels, length, WIDTH, False)
    peak, mass = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, tl.minimum(first + QUERIES, length), 32):
        keys = start + tl.arange(0, 32)
        logits = scale * tl.dot(queries, load_tile(k, keys, channels, length, WIDTH, False).T)
        logits = tl.where(keys <= rows[:, None], logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        values = load_tile(v, keys, channels, length, WIDTH, False)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * WIDTH + channels, sums / mass[:, None], rows[:, None] < length)


def attention_case(name: str, dtype: DType, queries: int, width: int, ptx_version: int) -> Case:
    random, length, scale = Random(name), 75, 0.25
    target = int(name[1:].partition("_")[0])
    q, k, v = (random.values(dtype, length, width) for _ in range(3))
    out = attention(q, k, v, scale, np.tri(length, dtype=bool))
    grid, constants = (triton.cdiv(length, queries),), {"QUERIES": queries, "WIDTH": width}
    kernel = Triton(causal_attention, target, grid, constants, {"num_warps": queries // 16}, ptx_version)
    return Case(name, kernel, {"q": q, "k": k, "v": v, "out": out, "length": length, "scale": scale})


def cases() -> Iterator[Case]:
    yield attention_case("t90_attention_bf16", BF16, queries=64, width=64, ptx_version=88)
    yield attention_case("t90_attention_f16", F16, queries=64, width=32, ptx_version=90)
    yield attention_case("t90_attention_bf16_n128", BF16, queries=64, width=128, ptx_version=88)
    yield attention_case("t90_attention_f16_n128", F16, queries=64, width=128, ptx_version=88)
    yield attention_case("t100_attention_bf16", BF16, queries=64, width=32, ptx_version=88)
    yield attention_case("t80_attention_f16", F16, queries=32, width=32, ptx_version=80)
