"""Layouts that Triton never picks by itself. Gluon, its lower-level language, takes them as an order."""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from oracle.answers import product
from oracle.arrays import BF16, Random
from oracle.case import Case
from oracle.triton_compiler import Triton


@gluon.constexpr_function
def core_matrices(rows: int, columns: int) -> gl.SharedLinearLayout:
    """Whole 8 by 8 matrices, one after another. Each pair is the row and column that one bit of an offset adds."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    return gl.SharedLinearLayout(across[:3] + down[:3] + across[3:] + down[3:], alignment=128)


@gluon.jit
def offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None] * COLUMNS + columns[None, :]


@gluon.jit
def unswizzled(x: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    values = gl.load(x + offsets(ROWS, COLUMNS, gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])))
    return gl.allocate_shared_memory(values.dtype, values.shape, core_matrices(ROWS, COLUMNS), values)


@gluon.jit
def unswizzled_matmul(a: gl.tensor, b: gl.tensor, c: gl.tensor, TRANSPOSED: gl.constexpr) -> None:
    """c [64, 32] = a b, from a [64, 32] and bᵀ, or else from aᵀ and b [32, 32]."""
    if TRANSPOSED:
        left, right = unswizzled(a, 32, 64).permute((1, 0)), unswizzled(b, 32, 32)
    else:
        left, right = unswizzled(a, 64, 32), unswizzled(b, 32, 32).permute((1, 0))
    hopper.fence_async_shared()
    fragments: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 32, 16])
    sums = hopper.warpgroup_mma(left, right, gl.zeros((64, 32), gl.float32, fragments))
    gl.store(c + offsets(64, 32, fragments), sums)


def cases() -> Iterator[Case]:
    for name, transposed in (("t90_wgmma_bf16_swizzle0", False), ("t90_wgmma_bf16_transposed0", True)):
        random = Random(name)
        a, b = random.values(BF16, 64, 32), random.values(BF16, 32, 32)
        stored = {"a": a.T, "b": b} if transposed else {"a": a, "b": b.T}
        yield Case(name, Triton(unswizzled_matmul, 90, (1,), {"TRANSPOSED": transposed}), stored | {"c": product(a, b)})
