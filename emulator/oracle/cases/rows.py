"""Triton kernels that give a row to each block: norms, sorts, scans and quantisers."""

from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl

from oracle.answers import APPROXIMATE, U
from oracle.arrays import BF16, E4M3, E5M2, F16, F32, F64, I32, I64, U8, Random, roundoff, wide
from oracle.case import Case, Output
from oracle.triton_compiler import Triton


@triton.jit
def layer_norm(x: tl.tensor, weight: tl.tensor, y: tl.tensor, width: tl.tensor, epsilon: tl.tensor) -> None:
    columns = tl.arange(0, 512)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    tl.store(y + at, normed * tl.load(weight + columns, inside), inside)


def layer_norm_case(random: Random) -> Case:
    x, weight, width = random.values(BF16, 4, 400), random.values(BF16, 400), 400
    rows, factors = wide(x, weight)
    scale = factors / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    # The sum behind the mean gives the absolute error, and that behind the variance adds to the relative one.
    absolute = width * U * (abs(rows).mean(1, keepdims=True) * abs(scale)).max()
    y = Output(BF16, (rows - rows.mean(1, keepdims=True)) * scale, absolute, roundoff(BF16) + width * U)
    arguments = {"x": x, "weight": weight, "y": y, "width": width, "epsilon": 1e-5}
    return Case("t80_layer_norm", Triton(layer_norm, 80, (4,), ptx_version=90), arguments)


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, width: tl.tensor) -> None:
    columns = tl.arange(0, 1024)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + at, weights / tl.sum(weights), inside)


def softmax_case(random: Random) -> Case:
    x, width = random.values(F16, 32, 1000), 1000
    weights = np.exp(x.astype(F64))
    # An exponent lies above -16 and takes three roundings, above and below the fraction bar.
    relative = width * U + 2 * 16 * 3 * U + 3 * APPROXIMATE
    y = Output(F32, weights / weights.sum(1, keepdims=True), relative=relative)
    return Case("t80_softmax", Triton(softmax, 80, (len(x),)), {"x": x, "y": y, "width": width})


@triton.jit
def cross_entropy(logits: tl.tensor, labels: tl.tensor, losses: tl.tensor, best: tl.tensor, width: tl.tensor) -> None:
    row, columns = tl.program_id(0), tl.arange(0, 256)
    values = tl.load(logits + row * width + columns, columns < width, -float("inf")).to(tl.float32)
    peak, at = tl.max(values, 0, return_indices=True)
    chosen = tl.load(logits + row * width + tl.load(labels + row))
    tl.store(losses + row, peak + tl.log(tl.sum(tl.exp(values - peak))) - chosen)
    tl.store(best + row, at)


def cross_entropy_case(random: Random) -> Case:
    logits, labels = random.values(F16, 6, 201), random.below(201, 6).astype(I64)
    (values,) = wide(logits)
    losses = np.log(np.exp(values).sum(1)) - values[np.arange(6), labels]
    # The logarithm turns the sum's relative error into an absolute one. The other steps round values below 16.
    outputs = {"losses": Output(F32, losses, 201 * U + 16 * 4 * APPROXIMATE), "best": Output(I32, values.argmax(1))}
    arguments = {"logits": logits, "labels": labels, **outputs, "width": 201}
    return Case("t90_cross_entropy", Triton(cross_entropy, 90, (6,)), arguments)


@triton.jit
def sort_rows(x: tl.tensor, y: tl.tensor) -> None:
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + at, tl.sort(tl.load(x + at)))


def sort_case(random: Random) -> Case:
    x = random.values(F32, 3, 256)
    return Case("t80_sort", Triton(sort_rows, 80, (3,)), {"x": x, "y": Output(F32, np.sort(x))})


@triton.jit
def rank_rows(x: tl.tensor, order: tl.tensor) -> None:
    """Sorts 64-bit keys of a value above its index, greatest first."""
    columns = tl.arange(0, 64)
    at = tl.program_id(0) * 64 + columns
    keys = tl.sort(tl.load(x + at).to(tl.int64) << 32 | columns, descending=True)
    tl.store(order + at, keys.to(tl.int32))


def argsort_case(random: Random) -> Case:
    x = random.below(40, 3, 64) - 20
    order = Output(I32, np.argsort(x, stable=True)[:, ::-1])
    return Case("t90_argsort", Triton(rank_rows, 90, (3,), options={"num_warps": 2}), {"x": x, "order": order})


@triton.jit
def top_k(scores: tl.tensor, chosen: tl.tensor) -> None:
    """The indices of the 8 greatest of 256 scores, greatest first."""
    row, experts = tl.program_id(0), tl.arange(0, 256)
    left = tl.load(scores + row * 256 + experts)
    for place in range(8):
        best = tl.argmax(left, 0)
        tl.store(chosen + row * 8 + place, best)
        left = tl.where(experts == best, -float("inf"), left)


def top_k_case(random: Random) -> Case:
    scores = random.values(F32, 32, 256)
    chosen = Output(I32, np.argsort(-scores, stable=True)[:, :8])
    return Case("t80_top_k", Triton(top_k, 80, (len(scores),)), {"scores": scores, "chosen": chosen})


@triton.jit
def compact(x: tl.tensor, y: tl.tensor) -> None:
    """Moves a row's positive values to its front, in order, and the others behind them."""
    first, columns = tl.program_id(0) * 512, tl.arange(0, 512)
    values = tl.load(x + first + columns)
    kept = (values > 0).to(tl.int32)
    before = tl.cumsum(kept) - kept
    tl.store(y + first + tl.where(values > 0, before, tl.sum(kept) + columns - before), values)


def compact_case(random: Random) -> Case:
    x = random.values(F16, 2, 512)
    y = Output(F16, np.take_along_axis(x, np.argsort(x <= 0, stable=True), 1))
    return Case("t80_scan_compact", Triton(compact, 80, (2,), ptx_version=80), {"x": x, "y": y})


@triton.jit
def compose(gain: tl.tensor, state: tl.tensor, next_gain: tl.tensor, next_state: tl.tensor) -> tl.tensor:
    return gain * next_gain, state * next_gain + next_state


@triton.jit
def recurrence(gains: tl.tensor, x: tl.tensor, y: tl.tensor) -> None:
    """y[t] = gains[t] y[t - 1] + x[t], down the columns of a [64, 4] tile."""
    at = tl.arange(0, 64)[:, None] * 4 + tl.arange(0, 4)
    _, states = tl.associative_scan((tl.load(gains + at), tl.load(x + at)), 0, compose)
    tl.store(y + at, states)


def recurrence_case(random: Random) -> Case:
    gains, x = np.tanh(random.values(F64, 64, 4)), random.values(F64, 64, 4)
    y = x.copy()
    for step in range(1, 64):
        y[step] += gains[step] * y[step - 1]
    # No gain exceeds 1, and a term takes at most two roundings a step, here and in the kernel.
    output = Output(F64, y, 4 * 64 * roundoff(F64) * abs(x).sum(0).max())
    return Case("t90_scan_f64", Triton(recurrence, 90, (1,), ptx_version=90), {"gains": gains, "x": x, "y": output})


@triton.jit
def quantize(x: tl.tensor, codes: tl.tensor, scales: tl.tensor) -> None:
    """Each group of 128 gets the scale that takes its largest magnitude to 448."""
    groups = tl.program_id(0) * 4 + tl.arange(0, 4)
    at = groups[:, None] * 128 + tl.arange(0, 128)
    values = tl.load(x + at).to(tl.float32)
    scale = tl.div_rn(tl.max(tl.abs(values), 1), 448.0)
    tl.store(codes + at, tl.div_rn(values, scale[:, None]).to(tl.float8e4nv))
    tl.store(scales + groups, scale)


def quantize_case(random: Random) -> Case:
    x = random.values(BF16, 8, 128)
    scales = abs(x.astype(F32)).max(1) / F32(448)
    outputs = {"codes": Output(E4M3, x.astype(F32) / scales[:, None]), "scales": Output(F32, scales)}
    return Case("t90_quantize_e4m3", Triton(quantize, 90, (2,)), {"x": x, **outputs})


@triton.jit
def convert(x: tl.tensor, codes: tl.tensor, narrowed: tl.tensor, widened: tl.tensor) -> None:
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(narrowed + at, tl.load(x + at).to(narrowed.dtype.element_ty))
    tl.store(widened + at, tl.load(codes + at).to(widened.dtype.element_ty))


def convert_cases() -> Iterator[Case]:
    """Every FP8 code is widened. Narrowed are each code's value, each tie, its two neighbours, and overflows."""
    for name, fp8, wider in (("t90_convert_e4m3", E4M3, BF16), ("t90_convert_e5m2", E5M2, F16)):
        codes = np.arange(1024).astype(U8).view(fp8)
        values = np.unique(codes[np.isfinite(codes)].astype(F32))
        ties = (values[1:] + values[:-1]) / 2
        near = [values, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), [-1e9, 1e9]]
        x = np.resize(np.concatenate(near), 1024).astype(F32)
        outputs = {"narrowed": Output(fp8, x.clip(values[0], values[-1])), "widened": Output(wider, codes.astype(F32))}
        yield Case(name, Triton(convert, 90, (4,), options={"num_warps": 2}), {"x": x, "codes": codes, **outputs})


@triton.jit
def rotate(x: tl.tensor, angles: tl.tensor, y: tl.tensor) -> None:
    """Turns each pair of neighbours by its angle."""
    pairs = tl.program_id(0) * 64 + tl.arange(0, 64)
    at, angle = pairs[:, None] * 2 + tl.arange(0, 2), tl.load(angles + pairs)
    real, imaginary = tl.split(tl.load(x + at))
    cosine, sine = tl.cos(angle), tl.sin(angle)
    tl.store(y + at, tl.join(real * cosine - imaginary * sine, real * sine + imaginary * cosine))


def rotate_case(random: Random) -> Case:
    # Past 105,615 the math library reduces an angle with a table, a loop and a local array.
    x, angles = random.values(F32, 128, 2), random.values(F32, 128) * F32(100_000)
    turned = (x.astype(F64) @ [1, 1j]) * np.exp(1j * angles.astype(F64))
    y = Output(F32, np.stack([turned.real, turned.imag], 1), (APPROXIMATE + 2 * U) * float(abs(x).sum(1).max()))
    return Case("t80_rotate", Triton(rotate, 80, (2,), options={"num_warps": 2}), {"x": x, "angles": angles, "y": y})


def cases() -> Iterator[Case]:
    norms = (layer_norm_case, softmax_case, cross_entropy_case)
    orders = (sort_case, argsort_case, top_k_case, compact_case, recurrence_case)
    for build in (*norms, *orders, quantize_case, rotate_case):
        yield build(Random(build.__name__))
    yield from convert_cases()
