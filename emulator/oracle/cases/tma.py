"""Triton kernels that move tiles with TMA, with warp specialisation and in clusters."""

from collections.abc import Iterator

import triton
import triton.language as tl

from oracle.answers import product, total
from oracle.arrays import BF16, F16, F32, I8, I32, DType, Random
from oracle.case import Case, Output, TensorMap
from oracle.triton_compiler import Triton


@triton.jit
def mapped_matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, k: tl.tensor, SPECIALIZE: tl.constexpr) -> None:
    """c = a bᵀ, where each is a descriptor of its tiles."""
    top, left = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    sums = tl.zeros(c.block_shape, tl.float32)
    for step in tl.range(tl.cdiv(k, a.block_shape[1]), warp_specialize=SPECIALIZE):
        depth = step * a.block_shape[1]
        sums = tl.dot(a.load([top, depth]), b.load([left, depth]).T, sums)
    c.store([top, left], sums.to(c.dtype))


@triton.jit
def self_mapped_matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    SPECIALIZE: tl.constexpr,
) -> None:
    a_tiles = tl.make_tensor_descriptor(a, [m, k], [k, 1], [ROWS, 32])
    b_tiles = tl.make_tensor_descriptor(b, [n, k], [k, 1], [32, 32])
    mapped_matmul(a_tiles, b_tiles, tl.make_tensor_descriptor(c, [m, n], [n, 1], [ROWS, 32]), k, SPECIALIZE)


def matmul_case(name: str, dtype: DType, shape: tuple[int, int, int], tile: tuple[int, int, int], blocks: int) -> Case:
    """Sizes are m, n, k. Each tile is shared by a cluster of `blocks`."""
    (m, n, k), (tile_m, tile_n, tile_k), random = shape, tile, Random(name)
    a, b = random.values(dtype, m, k), random.values(dtype, n, k)
    maps = {
        "a": TensorMap(a, (tile_m, tile_k)),
        "b": TensorMap(b, (tile_n, tile_k)),
        "c": TensorMap(product(a, b.T, dtype), (tile_m, tile_n)),
    }
    grid = (triton.cdiv(m, tile_m), triton.cdiv(n, tile_n))
    kernel = Triton(mapped_matmul, 90, grid, {"SPECIALIZE": False}, {"num_ctas": blocks, "num_stages": 2})
    return Case(name, kernel, maps | {"k": k})


def self_mapped_case(name: str, rows: int, specialize: bool, ptx_version: int) -> Case:
    random, m, n, k = Random(name), 90, 40, 136
    a, b = random.values(BF16, m, k), random.values(BF16, n, k)
    grid, constants = (triton.cdiv(m, rows), 2), {"ROWS": rows, "SPECIALIZE": specialize}
    kernel = Triton(self_mapped_matmul, 90, grid, constants, ptx_version=ptx_version)
    return Case(name, kernel, {"a": a, "b": b, "c": product(a, b.T), "m": m, "n": n, "k": k})


@triton.jit
def transpose_tiles(x: tl.tensor, y: tl.tensor) -> None:
    """Threads undo the swizzle of the load and apply that of the store, so TMA cannot cancel a mistake of its own."""
    top, left = tl.program_id(0) * x.block_shape[0], tl.program_id(1) * x.block_shape[1]
    y.store([left, top], x.load([top, left]).T)


def transpose_case(name: str, dtype: DType, shape: tuple[int, int], box: tuple[int, int]) -> Case:
    x = Random(name).values(dtype, *shape)
    grid = (triton.cdiv(shape[0], box[0]), triton.cdiv(shape[1], box[1]))
    maps = {"x": TensorMap(x, box), "y": TensorMap(Output(dtype, x.T), (box[1], box[0]))}
    return Case(name, Triton(transpose_tiles, 90, grid), {**maps})


@triton.jit
def sum_slabs(x: tl.tensor, bias: tl.tensor, y: tl.tensor) -> None:
    """Adds two slabs of a three-dimensional x, and a row of bias, to y in global memory."""
    slabs = x.load([2 * tl.program_id(0), 0, 0])
    y.atomic_add([0, 0], tl.sum(slabs, 0) + bias.load([32 * tl.program_id(0)]))


def reduce_case() -> Case:
    random = Random("sum_slabs")
    x, bias, y = random.below(1000, 5, 7, 24), random.below(1000, 96), random.below(1000, 7, 24)
    answer = Output(I32, y + x.sum(0) + bias.reshape(3, 32).sum(0)[:24], initial=y)
    maps = {"x": TensorMap(x, (2, 8, 32)), "bias": TensorMap(bias, (32,)), "y": TensorMap(answer, (8, 32))}
    return Case("t90_tma_reduce_3d", Triton(sum_slabs, 90, (3,)), {**maps})


@triton.jit
def sum_all(x: tl.tensor, y: tl.tensor) -> None:
    """A row is spread over the blocks of a cluster, so its sum crosses them."""
    row = tl.program_id(0)
    tl.store(y + row, tl.sum(tl.load(x + row * 1024 + tl.arange(0, 1024))))


def cluster_sum_case() -> Case:
    x = Random("sum_all").values(F32, 3, 1024)
    return Case("t90_cluster_sum", Triton(sum_all, 90, (3,), options={"num_ctas": 4}), {"x": x, "y": total(x, 1)})


def cases() -> Iterator[Case]:
    yield self_mapped_case("t90_tma_device_maps", rows=64, specialize=False, ptx_version=90)
    yield self_mapped_case("t90_tma_warp_specialized", rows=128, specialize=True, ptx_version=88)
    yield matmul_case("t90_tma_host_maps", F16, (72, 40, 136), (64, 64, 64), blocks=1)
    yield matmul_case("t90_tma_cluster", BF16, (100, 40, 96), (128, 64, 32), blocks=2)
    yield transpose_case("t90_tma_swizzle128_32", F32, (20, 72), (8, 64))
    yield transpose_case("t90_tma_swizzle32_64", BF16, (40, 24), (32, 16))
    yield transpose_case("t90_tma_swizzle0_128", I8, (144, 32), (128, 16))
    yield transpose_case("t90_tma_swizzle0_narrow", F32, (12, 24), (4, 16))
    yield reduce_case()
    yield cluster_sum_case()
