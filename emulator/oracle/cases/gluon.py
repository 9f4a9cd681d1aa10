"""Layouts that Triton never picks by itself. Gluon, its lower-level language, takes them as an order."""

from collections.abc import Iterator

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from oracle.answers import product
from oracle.arrays import BF16, I32, Random
from oracle.case import Case, Output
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


@gluon.jit
def shared_slabs(x: gl.tensor, y: gl.tensor) -> None:
    """y [2, 16, 32] = x. One copy fills both blocks, and each stores half of the columns."""
    in_both: gl.constexpr = gl.NVMMASharedLayout(128, 32, 3, cga_layout=((0, 0, 0),))
    slabs = hopper.tma.make_tensor_descriptor(x, [2, 16, 32], [512, 32, 1], [2, 16, 32], in_both)
    box = gl.allocate_shared_memory(gl.int32, [2, 16, 32], in_both)
    arrived = hopper.mbarrier.allocate_mbarrier()
    hopper.mbarrier.init(arrived, count=1)
    hopper.mbarrier.expect(arrived, 2 * 16 * 32 * 4)
    hopper.tma.async_load(slabs, [0, 0, 0], arrived, box, multicast=True)
    hopper.mbarrier.wait(arrived, 0)
    halves: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0], ((0, 1),))
    gl.store(y + offsets(32, 32, halves), box.reshape([32, 32]).load(halves))


def cases() -> Iterator[Case]:
    x = Random("shared_slabs").below(1000, 2, 16, 32)
    in_cluster = Triton(shared_slabs, 90, (1,), options={"num_ctas": 2})
    yield Case("t90_tma_multicast_3d", in_cluster, {"x": x, "y": Output(I32, x)})
    for name, transposed in (("t90_wgmma_bf16_swizzle0", False), ("t90_wgmma_bf16_transposed0", True)):
        random = Random(name)
        a, b = random.values(BF16, 64, 32), random.values(BF16, 32, 32)
        stored = {"a": a.T, "b": b} if transposed else {"a": a, "b": b.T}
        yield Case(name, Triton(unswizzled_matmul, 90, (1,), {"TRANSPOSED": transposed}), stored | {"c": product(a, b)})
