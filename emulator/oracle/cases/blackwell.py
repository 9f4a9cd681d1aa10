"""What only Gluon can order on Blackwell: pairs of blocks, every shape of a load, copies and launch control."""

from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import clc, mbarrier

from oracle.answers import product
from oracle.arrays import BF16, F32, I8, I32, Random
from oracle.case import Case, Output, TensorMap
from oracle.cases.gluon import offsets
from oracle.triton_compiler import Triton


@gluon.jit
def staged(x: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr, BLOCKS: gl.constexpr) -> gl.tensor:
    """x in shared memory. `BLOCKS` says how a cluster shares it."""
    values = gl.load(x + offsets(ROWS, COLUMNS, gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], BLOCKS)))
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], values.dtype, cga_layout=BLOCKS)
    return gl.allocate_shared_memory(values.dtype, values.shape, layout, values)


@gluon.jit
def new_barrier() -> gl.tensor:
    barrier = mbarrier.allocate_mbarrier()
    mbarrier.init(barrier, count=1)
    return barrier


@gluon.jit
def pair_matmul(a: gl.tensor, b: gl.tensor, c: gl.tensor, M: gl.constexpr) -> None:
    """c [M, 32] = a [M, 32] bᵀ, by two blocks that each hold half of the rows of a and of b."""
    halves: gl.constexpr = ((1, 0),)
    left, right = staged(a, M, 32, halves), staged(b, 32, 32, halves)
    layout: gl.constexpr = blackwell.TensorMemoryLayout((M // 2, 32), 1, cga_layout=halves, two_ctas=True)
    sums = blackwell.allocate_tensor_memory(gl.float32, [M, 32], layout)
    done = new_barrier()
    blackwell.fence_async_shared(cluster=True)
    gl.barrier(cluster=True)
    blackwell.tcgen05_mma(left, right.permute((1, 0)), sums, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0)
    values = sums.load()
    gl.store(c + offsets(M, 32, values.type.layout), values)


@gluon.jit
def copy_and_load(x: gl.tensor, y: gl.tensor, SHAPES: gl.constexpr) -> None:
    """Copies x [128, 8] to tensor memory, and stores to y what it loads in each of `SHAPES`."""
    resident = blackwell.allocate_tensor_memory(gl.float32, [128, 8], blackwell.TensorMemoryLayout((128, 8), 1))
    source = staged(x, 128, 8, ())
    done = new_barrier()
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(source, resident)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    for index in gl.static_range(len(SHAPES)):
        values = resident.load(resident.get_reg_layout(instr_variant=SHAPES[index]))
        gl.store(y + index * 128 * 8 + offsets(128, 8, values.type.layout), values)


@gluon.jit
def transpose_bytes(x: gl.tensor, y: gl.tensor) -> None:
    """Moves x [32, 64] through shared memory twice, in layouts that suit the 8-bit `ldmatrix` and `stmatrix`."""
    shared: gl.constexpr = gl.NVMMASharedLayout(64, 8)
    plain: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    lanes: gl.constexpr = [[4, 0], [8, 0], [0, 1], [0, 2], [0, 4]]
    columns: gl.constexpr = gl.DistributedLinearLayout(
        [[1, 0], [2, 0], [0, 8], [16, 0]], lanes, [[0, 16], [0, 32]], [], [32, 64]
    )
    tile = gl.allocate_shared_memory(gl.int8, [32, 64], shared, gl.load(x + offsets(32, 64, plain)))
    values = tile.load(columns) + offsets(32, 64, columns).to(gl.int8) * 3
    pairs: gl.constexpr = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    rows: gl.constexpr = gl.DistributedLinearLayout(
        [[1, 0], [0, 8], [8, 0], [16, 0]], pairs, [[0, 16], [0, 32]], [], [32, 64]
    )
    tile.store(gl.convert_layout(values, rows))
    gl.store(y + offsets(32, 64, plain), tile.load(plain))


@gluon.jit
def take_over(y: gl.tensor) -> None:
    """Counts how often the work of each block of a [5, 2] grid is done."""
    response = gl.allocate_shared_memory(gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    answered = new_barrier()
    column, row = gl.program_id(0), gl.program_id(1)
    has_work, phase = gl.to_tensor(True), 0
    while has_work:
        gl.atomic_add(y + row * 5 + column, 1 + row * 5 + column)
        mbarrier.expect(answered, 16)
        clc.try_cancel(response, answered)
        mbarrier.wait(answered, phase)
        result = clc.load_result(response)
        has_work, column, row = result.is_canceled(), result.program_id(0), result.program_id(1)
        phase ^= 1


@triton.jit
def permute_rows(x: tl.tensor, sources: tl.tensor, y: tl.tensor) -> None:
    """Gathers rows of x, adds each one's place so that threads undo the swizzle, and scatters them in reverse."""
    places = tl.arange(0, 16)
    y.scatter(x.gather(tl.load(sources + places), 0) + places[:, None], 15 - places, 0)


def cases() -> Iterator[Case]:
    for m in (128, 256):
        random = Random(f"pair_{m}")
        a, b = random.values(BF16, m, 32), random.values(BF16, 32, 32)
        kernel = Triton(pair_matmul, 100, (1,), {"M": m}, {"num_ctas": 2})
        yield Case(f"t100_pair_m{m}", kernel, {"a": a, "b": b, "c": product(a, b.T)})

    x, shapes = Random("copy_and_load").values(F32, 128, 8), ("32x32b", "16x64b", "16x128b", "16x256b")
    copies = Output(F32, np.stack([x] * len(shapes)))
    yield Case("t100_copy_and_load", Triton(copy_and_load, 100, (1,), {"SHAPES": shapes}), {"x": x, "y": copies})

    x = Random("transpose_bytes").values(I8, 32, 64)
    y = Output(I8, x + (3 * np.arange(x.size)).astype(I8).reshape(x.shape))
    yield Case("t100_byte_matrices", Triton(transpose_bytes, 100, (1,)), {"x": x, "y": y})

    counts = Output(I32, 1 + np.arange(10), initial=np.zeros(10, I32))
    yield Case("t100_launch_control", Triton(take_over, 100, (5, 2)), {"y": counts})

    random = Random("permute_rows")
    x, sources = random.below(1000, 20, 32), random.below(24, 16)
    rows = np.concatenate([x, np.zeros((4, 32), I32)])[sources] + np.arange(16)[:, None]
    maps = {"x": TensorMap(x, (1, 32)), "sources": sources, "y": TensorMap(Output(I32, rows[::-1]), (1, 32))}
    yield Case("t100_tma_gather_scatter", Triton(permute_rows, 100, (1,)), maps)
