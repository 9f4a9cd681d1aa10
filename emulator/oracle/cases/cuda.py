"""The CUDA C++ kernels. Each faulty twin is the same source and launch, built with one more macro."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from oracle.answers import product
from oracle.arrays import BF16, E4M3, F16, F32, I8, I32, U8, U32, DType, Random, wide
from oracle.case import Argument, Case, Fault, Output, TensorMap
from oracle.cuda_compiler import SOURCES, Cuda


def with_twins(kernel: Cuda, arguments: dict[str, Argument], **twins: Fault) -> Iterator[Case]:
    yield Case(f"cu{kernel.target.rstrip('a')}_{kernel.entry}", kernel, arguments)
    for macro, fault in twins.items():
        yield Case(f"bad_{kernel.entry}_{macro.lower()}", replace(kernel, macros=(macro,)), arguments, fault)


def wgmma_tile(random: Random) -> Iterator[Case]:
    a, b = random.values(F16, 64, 64), random.values(F16, 8, 64)
    return with_twins(
        Cuda("wgmma_tile", "90a", (1,), (128,)),
        {"a": TensorMap(a, (64, 64), 128), "b": b, "c": product(a, b.T)},
        NO_PROXY_FENCE=Fault("race", "wgmma"),
        OPERAND_REUSED=Fault("race", "st.shared"),
        RESULT_READ_EARLY=Fault("race", "wgmma"),
    )


def at_its_line(kind: str, entry: str, instruction: str) -> Fault:
    """A fault whose report must name the source line that holds `instruction`."""
    lines = (SOURCES / f"{entry}.cu").read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if instruction in line)
    return Fault(kind, instruction, f"{entry}.cu:{number}")


def tensor_tile(random: Random) -> Iterator[Case]:
    a, b = random.values(F16, 128, 16), random.values(F16, 8, 16)
    ones = np.ones((1, 128), F16)
    c = product(np.concatenate([a.T, ones]).T, np.concatenate([b.T, ones[:, :8]]))
    at = partial(at_its_line, entry="tensor_tile")
    return with_twins(
        Cuda("tensor_tile", "100a", (1,), (128,)),
        {"a": a, "b": b, "c": c},
        PERMIT_GIVEN_UP=at("trap", instruction="tcgen05.alloc"),
        NO_PROXY_FENCE=at("race", instruction="tcgen05.mma"),
        PAST_ALLOCATION=at("out-of-bounds", instruction="tcgen05.st"),
        WRONG_LANES=at("out-of-bounds", instruction="tcgen05.st"),
        SUMS_NOT_SET=at("uninitialized", instruction="tcgen05.mma"),
        NO_STORE_WAIT=at("race", instruction="tcgen05.st"),
        HOPPER_DESCRIPTOR=at("trap", instruction="tcgen05.mma"),
        OPERAND_REUSED=at("race", instruction="tcgen05.mma"),
        READ_BEFORE_WAIT=at("race", instruction="tcgen05.ld"),
        NO_COMMIT=Fault("deadlock", "mbarrier.try_wait"),
        NO_LOAD_WAIT=at("race", instruction="tcgen05.dealloc"),
        NO_DEALLOC=at("trap", instruction="tcgen05.alloc"),
    )


def tensor_pair(random: Random) -> Iterator[Case]:
    a, b = random.values(F16, 128, 16), random.values(F16, 16, 16)
    at = partial(at_its_line, entry="tensor_pair")
    return with_twins(
        Cuda("tensor_pair", "100a", (2,), (128,), cluster=(2, 1, 1)),
        {"a": a, "b": b, "c": product(a, b.T)},
        PEER_NOT_STARTED=at("race", instruction="tcgen05.alloc"),
        PEER_OPERAND_LATE=at("race", instruction="tcgen05.mma"),
        ONE_BLOCK_FREES=at("trap", instruction="tcgen05.alloc"),
    )


def bulk_pipeline(random: Random) -> Iterator[Case]:
    x = random.below(1000, 7, 64)
    return with_twins(
        Cuda("bulk_pipeline", "90a", (1,), (96,)),
        {"x": x, "y": Output(I32, x.cumsum(0)), "rows": len(x)},
        SLOT_FREED_EARLY=Fault("race", "cp.async.bulk.shared"),
        TOO_MANY_BYTES=Fault("deadlock", "mbarrier.try_wait"),
        NO_PROXY_FENCE=Fault("race", "cp.async.bulk.global"),
        SOURCE_REUSED=Fault("race", "st.shared"),
        LAST_STORE_ABANDONED=Fault("race", "cp.async.bulk.global"),
    )


def tile_sums(random: Random) -> Iterator[Case]:
    x = random.below(1000, 16, 32)
    return with_twins(
        Cuda("tile_sums", "90a", (4,), (32,), cluster=(2, 1, 1)),
        {"x": TensorMap(x, (8, 32)), "y": Output(I32, np.outer([1, 2, 3, 4], x.sum(0)))},
        READ_BEFORE_WAIT=Fault("race", "ld.shared"),
    )


def cluster_rotate(random: Random) -> Iterator[Case]:
    x = random.below(1000, 2, 4, 64)
    return with_twins(
        Cuda("cluster_rotate", "90", (8,), (64,), cluster=(4, 1, 1)),
        {"x": x, "y": Output(I32, np.roll(x, -1, 1)), "totals": Output(I32, x.sum((1, 2)))},
        BLOCK_BARRIER_ONLY=Fault("race", "ld."),
        NEIGHBOUR_LEAVES=Fault("race", "ld."),
    )


def transpose(random: Random) -> Iterator[Case]:
    x = random.values(F32, 21, 35)
    return with_twins(
        Cuda("transpose", "80", (3, 2), (16, 16)),
        {"x": x, "y": Output(F32, x.T), "height": 21, "width": 35},
        NO_EDGE_TEST=Fault("out-of-bounds", "ld.global"),
        SHORT_TILE=Fault("out-of-bounds", "st.shared"),
        READS_PADDING=Fault("uninitialized", "ld.shared"),
        NO_BARRIER=Fault("race", "st.shared"),
    )


def reverse_in_place(random: Random) -> Iterator[Case]:
    x = random.values(F32, 3, 96)
    return with_twins(
        Cuda("reverse_in_place", "80", (3,), (96,)),
        {"x": Output(F32, x[:, ::-1], initial=x)},
        NO_BARRIER=Fault("race", "st.global"),
    )


def row_sums(random: Random) -> Iterator[Case]:
    x = random.below(1000, 5, 171)
    finished = Output(U32, np.array([len(x)]), initial=np.zeros(1, U32))
    sums = {"y": Output(I32, x.sum(1)), "finished": finished, "total": Output(I32, x.sum().reshape(1))}
    return with_twins(
        Cuda("row_sums", "80", (len(x),), (32,)),
        {"x": x, **sums, "width": 171},
        ASSUMES_ALIGNED_ROWS=Fault("misaligned", "ld.global"),
        ASSUMES_ZEROED_OUTPUT=Fault("uninitialized", "ld.global"),
        NO_FENCE=Fault("race", "ld.global"),
    )


def histogram(random: Random) -> Iterator[Case]:
    x = random.values(U8, 1001)
    return with_twins(
        Cuda("histogram", "80", (3,), (96,)),
        {"x": x, "counts": Output(I32, np.bincount(x // 8), initial=np.zeros(32, I32)), "length": len(x)},
        PLAIN_GLOBAL_ADD=Fault("race", ".global"),
    )


def reverse_rows(random: Random) -> Iterator[Case]:
    x = random.values(I32, 3, 256)
    return with_twins(
        Cuda("reverse_rows", "80", (1,), (64,)),
        {"x": x, "y": Output(I32, x[:, ::-1]), "rows": len(x)},
        ONE_GROUP_SHORT=Fault("race", "ld.shared"),
    )


def handoff(random: Random) -> Iterator[Case]:
    x = random.below(1000, 5, 32)
    return with_twins(
        Cuda("handoff", "80", (1,), (64,)),
        {"x": x, "y": Output(I32, x[:, ::-1] ** 2), "rows": len(x)},
        WAITS_FOR_FIRST_SLOT=Fault("deadlock", "bar.sync"),
    )


def collatz(random: Random) -> Iterator[Case]:
    def steps(n: int) -> int:
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    x = 1 + random.below(100_000, 4, 32)
    packed = [sorted((steps(int(n)) for n in warp), key=lambda count: count % 2 == 0) for warp in x]
    return with_twins(
        Cuda("collatz", "80", (2,), (64,)),
        {"x": x, "packed": Output(I32, np.array(packed))},
        NEVER_ENDS=Fault("step-limit", ""),  # Any instruction of the loop may be the last.
    )


def expression_trees(random: Random) -> Iterator[Case]:
    def apply(weight: int | None, left: int, right: int) -> int:
        return left - right if weight is None else weight * left + right

    def evaluate(row: list[int], height: int, outer: int | None) -> int:
        if height == 0:
            return apply(outer, ~row[0] if row[0] % 2 else row[0] ** 2, 1)
        own = height + 2 if row[0] % 3 else None
        return apply(own, evaluate(row, height - 1, own), evaluate(row[2 ** (height - 1) :], height - 1, own))

    x = random.below(1000, 80, 16)
    y = [evaluate(row, index % 5, None) % 2**32 for index, row in enumerate(x.tolist())]
    return with_twins(
        Cuda("expression_trees", "80", (2,), (40,)),
        {"x": x, "y": Output(U32, np.array(y))},
        NO_BASE_CASE=Fault("out-of-bounds", "call"),
    )


def medians(random: Random) -> Iterator[Case]:
    x, lengths = random.values(F32, 50, 15), 1 + random.below(15, 50)
    y = Output(F32, np.array([np.median(row[:length]) for row, length in zip(x, lengths, strict=True)]))
    return with_twins(Cuda("medians", "80", (2,), (32,)), {"x": x, "lengths": lengths, "y": y, "rows": len(x)})


def packed_halves(random: Random) -> Iterator[Case]:
    a, b = random.values(F16, 512), random.values(F16, 512)
    left, right = wide(a, b)
    outputs = {"sums": Output(F16, np.maximum(left * right + left, 0)), "rounded": Output(F16, a.astype(E4M3))}
    return with_twins(Cuda("packed_halves", "90", (1,), (256,)), {"a": a, "b": b, **outputs})


def wmma_case(name: str, dtype: DType, types: tuple[str, str, str], tile: tuple[int, int, int], orders: str) -> Case:
    """`orders` says for each operand whether it is stored by row (r) or by column (c)."""
    random = Random(name)
    a, b = random.values(dtype, 32, 32), random.values(dtype, 32, 32)
    if dtype == F32:  # wmma wants operands that are tf32 already.
        a, b = (operand.astype(F16).astype(F32) for operand in (a, b))
    values = (*tile, *types, *({"r": "row_major", "c": "col_major"}[order] for order in orders))
    keys = ("TILE_M", "TILE_N", "TILE_K", "STORED", "OPERAND", "SUM", "A_ORDER", "B_ORDER")
    macros = tuple(f"{key}={value}" for key, value in zip(keys, values, strict=True))
    stored = {"a": a.T if orders[0] == "c" else a, "b": b.T if orders[1] == "c" else b}
    return Case(name, Cuda("wmma_matmul", "80", (1,), (128,), macros), stored | {"c": product(a, b)})


def cases() -> Iterator[Case]:
    hopper = (wgmma_tile, bulk_pipeline, tile_sums, cluster_rotate, packed_halves)
    ampere = (transpose, reverse_in_place, row_sums, histogram, reverse_rows, handoff, collatz, medians)
    for family in (tensor_tile, tensor_pair, *hopper, *ampere, expression_trees):
        yield from family(Random(family.__name__))
    yield wmma_case("cu80_wmma_f16", F16, ("half", "half", "float"), (16, 16, 16), "rc")
    yield wmma_case("cu80_wmma_bf16", BF16, ("nv_bfloat16", "nv_bfloat16", "float"), (32, 8, 16), "cr")
    yield wmma_case("cu80_wmma_tf32", F32, ("float", "precision::tf32", "float"), (16, 16, 8), "rr")
    yield wmma_case("cu80_wmma_int8", I8, ("signed char", "signed char", "int"), (8, 32, 16), "cc")
