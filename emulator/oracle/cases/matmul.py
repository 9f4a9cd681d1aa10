"""Triton matmuls through pointers: every operand type, storage order and swizzle."""

from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl

from oracle.answers import half_product, product
from oracle.arrays import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, DType, Random, wide
from oracle.case import Case, Output, Scratch
from oracle.triton_compiler import Triton


@triton.jit
def load_tile(
    x: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, BY_COLUMN: tl.constexpr
) -> tl.tensor:
    """A tile of a [height, width] matrix, with zeros past its edges."""
    rows, columns = rows[:, None], columns[None, :]
    offsets = columns * height + rows if BY_COLUMN else rows * width + columns
    return tl.load(x + offsets, (rows < height) & (columns < width), 0.0)


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
    A_BY_COLUMN: tl.constexpr,
    B_BY_COLUMN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    sums = tl.zeros((TILE[0], TILE[1]), c.dtype.element_ty)
    for start in range(0, k, TILE[2]):
        depths = start + tl.arange(0, TILE[2])
        left = load_tile(a, rows, depths, m, k, A_BY_COLUMN)
        right = load_tile(b, depths, columns, k, n, B_BY_COLUMN)
        sums = tl.dot(left, right, sums, PRECISION, out_dtype=sums.dtype)
    tl.store(c + rows[:, None] * n + columns, sums, (rows[:, None] < m) & (columns < n))


def matmul_case(
    name: str,
    types: tuple[DType, DType],
    orders: str,
    shape: tuple[int, int, int],
    tile: tuple[int, int, int],
    half_sums: bool = False,
    precision: str = "tf32",
    warps: int = 4,
    ptx_version: int = 88,
) -> Case:
    """`orders` says for each operand whether it is stored by row (r) or by column (c). Sizes are m, n, k."""
    (m, n, k), random = shape, Random(name)
    a, b = random.values(types[0], m, k), random.values(types[1], k, n)
    target = int(name[1:].partition("_")[0])
    # tf32 keeps 10 bits of an operand's fraction, and three such products keep 20.
    operand_error = {"tf32": 2.0**-10, "tf32x3": 2.0**-20, "ieee": 0.0}[precision] if a.dtype == F32 else 0.0
    # Blackwell adds FP8 products as precisely as any others.
    left = a.astype(F32) if target >= 100 and a.dtype in (E4M3, E5M2) else a
    c = half_product(a, b) if half_sums else product(left, b, F64 if a.dtype == F64 else F32, operand_error)
    a_by_column, b_by_column = (order == "c" for order in orders)
    constants = {"TILE": tile, "A_BY_COLUMN": a_by_column, "B_BY_COLUMN": b_by_column, "PRECISION": precision}
    grid = (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]))
    kernel = Triton(matmul, target, grid, constants, {"num_warps": warps}, ptx_version)
    stored = {"a": a.T if a_by_column else a, "b": b.T if b_by_column else b}
    return Case(name, kernel, stored | {"c": c, "m": m, "n": n, "k": k})


@triton.jit
def split_k(a: tl.tensor, b: tl.tensor, partial: tl.tensor, state: tl.tensor, c: tl.tensor, k: tl.tensor) -> None:
    """Each block adds its part of a [32, 32] product to `partial` under a lock. `state` is the lock and a count."""
    sides, depths = tl.arange(0, 32), tl.program_id(0) * 32 + tl.arange(0, 32)
    sums = tl.dot(load_tile(a, sides, depths, 32, k, False), load_tile(b, depths, sides, k, 32, False))
    offsets = sides[:, None] * 32 + sides
    while tl.atomic_cas(state, 0, 1) == 1:
        pass
    earlier = tl.atomic_add(state + 1, 1)
    if earlier > 0:
        sums += tl.load(partial + offsets, cache_modifier=".cg")
    tl.store((c if earlier == tl.num_programs(0) - 1 else partial) + offsets, sums)
    tl.debug_barrier()
    tl.atomic_xchg(state, 0)


def split_k_case() -> Case:
    random, k, blocks = Random("split_k"), 112, 4
    a, b = random.values(F16, 32, k), random.values(F16, k, 32)
    state = Output(I32, np.array([0, blocks]), initial=np.zeros(2, I32))
    arguments = {"a": a, "b": b, "partial": Scratch(32 * 32 * 4), "state": state, "c": product(a, b), "k": k}
    return Case("t80_split_k_lock", Triton(split_k, 80, (blocks,)), arguments)


@triton.jit
def grouped_scaled(
    a: tl.tensor, b: tl.tensor, scales: tl.tensor, starts: tl.tensor, c: tl.tensor, k: tl.tensor
) -> None:
    """An expert layer: rows starts[e] to starts[e + 1] meet b[e], and every 32 terms have a scale of their own."""
    expert = tl.program_id(0)
    rows, end = tl.load(starts + expert) + tl.arange(0, 64), tl.load(starts + expert + 1)
    columns = tl.arange(0, 32)
    sums = tl.zeros((64, 32), tl.float32)
    for group in range(k // 32):
        depths = group * 32 + tl.arange(0, 32)
        left = load_tile(a, rows, depths, end, k, False)
        right = load_tile(b + expert * 32 * k, depths, columns, k, 32, True)
        sums += tl.dot(left, right) * tl.load(scales + rows * (k // 32) + group, rows < end, 0.0)[:, None]
    tl.store(c + rows[:, None] * 32 + columns, sums, rows[:, None] < end)


def grouped_case() -> Case:
    random, starts, groups = Random("grouped"), np.array([0, 7, 7, 62], I32), 3
    a, b = random.values(E4M3, 62, groups * 32), random.values(E4M3, 3, 32, groups * 32)
    scales = random.values(F32, 62, groups)
    experts = np.repeat(np.arange(3), np.diff(starts))
    left, right, factors = wide(a, b, scales)
    terms = (left * factors.repeat(32, 1))[:, None, :] * right[experts]
    c = Output(F32, terms.sum(-1), 1.5 * 32 * 2.0**-13 * abs(terms).sum(-1).max())  # As `product`, 32 at a time.
    arguments = {"a": a, "b": b, "scales": scales, "starts": starts, "c": c, "k": groups * 32}
    return Case("t90_grouped_scaled_e4m3", Triton(grouped_scaled, 90, (3,), ptx_version=90), arguments)


def cases() -> Iterator[Case]:
    f16, bf16, f32 = (F16, F16), (BF16, BF16), (F32, F32)
    # A wgmma operand's swizzle is the length in bytes of its tile's contiguous side, up to 128.
    yield matmul_case("t90_wgmma_f16_swizzle128", f16, "rc", (64, 32, 208), (64, 32, 64))
    yield matmul_case("t90_wgmma_bf16_swizzle64", bf16, "rc", (70, 16, 80), (64, 16, 32), ptx_version=90)
    yield matmul_case("t90_wgmma_f16_swizzle32", f16, "rc", (64, 32, 64), (64, 32, 16))
    yield matmul_case("t90_wgmma_bf16_transposed128", bf16, "cr", (48, 80, 48), (64, 128, 32))
    yield matmul_case("t90_wgmma_f16_transposed64", f16, "cr", (64, 32, 80), (64, 32, 32), ptx_version=90)
    yield matmul_case("t90_wgmma_bf16_transposed32", bf16, "rr", (64, 16, 64), (64, 16, 32))
    yield matmul_case("t90_wgmma_f16_unswizzled", f16, "rr", (64, 8, 64), (64, 8, 32))
    yield matmul_case("t90_wgmma_bf16_n256", bf16, "rc", (18, 256, 32), (64, 256, 16))
    yield matmul_case("t90_wgmma_f16_n256", f16, "rc", (18, 256, 32), (64, 256, 16))
    yield matmul_case("t90_wgmma_two_warpgroups", bf16, "rr", (100, 32, 64), (128, 32, 32), warps=8)
    yield matmul_case("t90_wgmma_half_sums", f16, "rc", (64, 32, 48), (64, 32, 16), half_sums=True)
    yield matmul_case("t90_wgmma_tf32", f32, "rc", (64, 16, 48), (64, 16, 32))
    yield matmul_case("t90_wgmma_int8", (I8, I8), "rc", (64, 32, 160), (64, 32, 64))
    yield matmul_case("t90_wgmma_e4m3_e5m2", (E4M3, E5M2), "rc", (64, 32, 64), (64, 32, 32), ptx_version=90)
    yield matmul_case("t90_wgmma_f16_n128", f16, "rc", (20, 128, 32), (64, 128, 32))
    yield matmul_case("t90_wgmma_e4m3_n64", (E4M3, E4M3), "rc", (64, 64, 64), (64, 64, 64))
    yield matmul_case("t90_wgmma_e4m3_n128", (E4M3, E4M3), "rc", (20, 128, 64), (64, 128, 64))
    yield grouped_case()
    yield matmul_case("t100_bf16_swizzle128", bf16, "rc", (70, 16, 144), (128, 16, 64))
    yield matmul_case("t100_f16_transposed_half_sums", f16, "cr", (64, 32, 48), (64, 32, 16), half_sums=True)
    yield matmul_case("t100_tf32_transposed", f32, "cr", (64, 32, 32), (64, 32, 16))
    yield matmul_case("t100_int8", (I8, I8), "rc", (64, 16, 96), (64, 16, 32))
    yield matmul_case("t100_e4m3_e5m2_transposed", (E4M3, E5M2), "cr", (64, 32, 128), (64, 32, 64))
    yield matmul_case("t80_mma_f16_ragged", f16, "rr", (37, 45, 51), (32, 32, 16))
    yield matmul_case("t80_mma_bf16_transposed", bf16, "cc", (48, 32, 112), (64, 32, 32), ptx_version=90)
    yield matmul_case("t80_mma_half_sums", f16, "rc", (32, 32, 48), (32, 32, 16), half_sums=True)
    yield matmul_case("t80_mma_tf32", f32, "rr", (32, 16, 48), (32, 16, 16), warps=2)
    yield matmul_case("t80_mma_tf32x3", f32, "rc", (16, 16, 32), (16, 16, 16), precision="tf32x3", warps=1)
    yield matmul_case("t80_mma_int8", (I8, I8), "rc", (32, 32, 160), (32, 32, 64))
    yield matmul_case("t80_mma_f64", (F64, F64), "rc", (16, 16, 32), (16, 16, 16), precision="ieee", warps=1)
    yield matmul_case("t89_mma_e4m3_e5m2", (E4M3, E5M2), "rc", (32, 32, 64), (32, 32, 32))
    yield matmul_case("t80_fma_f32", f32, "rr", (20, 16, 32), (16, 16, 16), precision="ieee")
    yield split_k_case()
