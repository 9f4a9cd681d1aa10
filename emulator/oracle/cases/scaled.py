"""Triton matmuls with block scales: MXFP8, MXFP4 and NVFP4."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from oracle.answers import product
from oracle.arrays import E4M3, E5M2, F32, U8, Array, Random
from oracle.case import Case
from oracle.triton_compiler import Triton


@triton.jit
def rows_of(x: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(x + tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH))


@triton.jit
def scaled_matmul(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    c: tl.tensor,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
) -> None:
    """c = a bᵀ, where every `GROUP` elements of a row share a scale."""
    m: tl.constexpr = SHAPE[0]
    n: tl.constexpr = SHAPE[1]
    k: tl.constexpr = SHAPE[2]
    left = rows_of(a, m, k // 2 if A_FORMAT == "e2m1" else k)
    right = rows_of(b, n, k // 2 if B_FORMAT == "e2m1" else k)
    of_rows, of_columns = rows_of(a_scales, m, k // GROUP), rows_of(b_scales, n, k // GROUP)
    sums = tl.dot_scaled(left, of_rows, A_FORMAT, right.T, of_columns, B_FORMAT)
    tl.store(c + tl.arange(0, m)[:, None] * n + tl.arange(0, n), sums)


def operand(random: Random, element: str, rows: int, k: int, group: int) -> tuple[Array, Array, Array]:
    """The stored codes, the stored scales, and the values that they stand for. Groups of 16 have E4M3 scales."""
    if element == "e2m1":
        codes = random.below(16, rows, k).astype(U8)
        stored, values = codes[:, ::2] | codes[:, 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn)
    else:
        stored = values = random.values({"e4m3": E4M3, "e5m2": E5M2}[element], rows, k)
    if group == 16:
        scales = factors = abs(random.values(F32, rows, k // group)).astype(E4M3)
    else:
        scales = (125 + random.below(5, rows, k // group)).astype(U8)
        factors = np.exp2(scales - 127.0)
    return stored, scales, values.astype(F32) * factors.astype(F32).repeat(group, 1)


def scaled_case(name: str, target: int, formats: tuple[str, str], shape: tuple[int, int, int], group: int = 32) -> Case:
    (m, n, k), random = shape, Random(name)
    a, a_scales, left = operand(random, formats[0], m, k, group)
    b, b_scales, right = operand(random, formats[1], n, k, group)
    constants = {"SHAPE": shape, "GROUP": group, "A_FORMAT": formats[0], "B_FORMAT": formats[1]}
    arguments = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales, "c": product(left, right.T)}
    return Case(name, Triton(scaled_matmul, target, (1,), constants), arguments)


def cases() -> Iterator[Case]:
    fp4 = ("e2m1", "e2m1")
    yield scaled_case("t100_mxfp4", 100, fp4, (128, 16, 128))
    yield scaled_case("t100_nvfp4", 100, fp4, (128, 64, 128), group=16)
    yield scaled_case("t100_mxfp8_mxfp4", 100, ("e4m3", "e2m1"), (128, 16, 128))
    yield scaled_case("t120_mxfp8", 120, ("e4m3", "e4m3"), (32, 16, 64))
    yield scaled_case("t120_mxfp4", 120, fp4, (32, 16, 128))
    yield scaled_case("t120_nvfp4", 120, fp4, (32, 16, 128), group=16)
    yield scaled_case("t90_mxfp8_mxfp4", 90, ("e4m3", "e2m1"), (64, 16, 64))
