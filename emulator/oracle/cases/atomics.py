"""Triton kernels whose blocks meet in global memory."""

from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl

from oracle.answers import total
from oracle.arrays import BF16, F16, F32, I32, I64, Random
from oracle.case import Case, Output, Scratch
from oracle.triton_compiler import Triton


@triton.jit
def histogram(x: tl.tensor, counts: tl.tensor, length: tl.tensor) -> None:
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    inside = at < length
    tl.atomic_add(counts + tl.arange(0, 64), tl.histogram(tl.load(x + at, inside, 0), 64, inside))


def histogram_case(random: Random) -> Case:
    x = random.below(64, 900)
    counts = Output(I32, np.bincount(x, minlength=64), initial=np.zeros(64, I32))
    return Case("t80_histogram", Triton(histogram, 80, (4,)), {"x": x, "counts": counts, "length": len(x)})


@triton.jit
def scatter_add(x: tl.tensor, targets: tl.tensor, y: tl.tensor) -> None:
    rows, columns = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, 64)
    values = tl.load(x + rows[:, None] * 64 + columns)
    tl.atomic_add(y + tl.load(targets + rows)[:, None] * 64 + columns, values, sem="relaxed")


def scatter_cases(random: Random) -> Iterator[Case]:
    targets = random.below(5, 24)
    chosen = targets == np.arange(5)[:, None]
    for name, dtype in (("t90_scatter_f32", F32), ("t80_scatter_f16", F16), ("t90_scatter_bf16", BF16)):
        # Sums of these small integers are exact in the 16-bit types, in any order.
        x = random.values(F32, 24, 64) if dtype == F32 else (random.below(17, 24, 64) - 8).astype(dtype)
        sums = total(chosen[:, :, None] * x.astype(F32), 1)
        y = Output(dtype, sums.answer, sums.absolute if dtype == F32 else 0, initial=np.zeros((5, 64), dtype))
        yield Case(name, Triton(scatter_add, int(name[1:3]), (3,)), {"x": x, "targets": targets, "y": y})


@triton.jit
def extremes(x: tl.tensor, words: tl.tensor, peaks: tl.tensor, least: tl.tensor, parity: tl.tensor) -> None:
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_max(peaks + at % 16, tl.load(x + at))
    word = tl.load(words + at)
    tl.atomic_min(least + at % 16, word)
    tl.atomic_xor(parity + at % 16, word)


def extremes_case(random: Random) -> Case:
    x, words = random.values(F32, 24, 16) - 2, random.values(I64, 24, 16)
    outputs = {
        "peaks": Output(F32, x.max(0), initial=np.full(16, -np.inf, F32)),
        "least": Output(I64, words.min(0), initial=np.full(16, np.iinfo(I64).max)),
        "parity": Output(I64, np.bitwise_xor.reduce(words), initial=np.zeros(16, I64)),
    }
    return Case("t80_atomic_extremes", Triton(extremes, 80, (3,), ptx_version=90), {"x": x, "words": words, **outputs})


@triton.jit
def chained_scan(x: tl.tensor, carries: tl.tensor, progress: tl.tensor, y: tl.tensor) -> None:
    """A running sum across blocks. Each draws a ticket from progress[0], and waits for progress[1] to reach it."""
    ticket = tl.atomic_add(progress, 1)
    at = ticket * 128 + tl.arange(0, 128)
    values = tl.load(x + at).to(tl.float32)
    while tl.atomic_add(progress + 1, 0, sem="acquire") != ticket:
        pass
    carry = tl.load(carries + ticket - 1, ticket > 0, 0.0)
    tl.store(carries + ticket, carry + tl.sum(values))
    tl.debug_barrier()
    tl.atomic_add(progress + 1, 1, sem="release")
    tl.store(y + at, carry + tl.cumsum(values))


def chained_scan_case(random: Random) -> Case:
    x, blocks = random.below(1000, 640), 5  # Every sum is an integer below 2^24, and so exact.
    progress = Output(I32, np.array([blocks, blocks]), initial=np.zeros(2, I32))
    arguments = {"x": x, "carries": Scratch(4 * blocks), "progress": progress, "y": Output(F32, x.cumsum())}
    return Case("t90_scan_chained", Triton(chained_scan, 90, (blocks,)), arguments)


def cases() -> Iterator[Case]:
    for build in (histogram_case, extremes_case, chained_scan_case):
        yield build(Random(build.__name__))
    yield from scatter_cases(Random("scatter"))
