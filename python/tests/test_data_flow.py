"""An emulated pass needs the outputs to come from the launches."""

import pytest
from conftest import written

from dsconform.testing import assert_conforms, check

OP, CASE = "layer/linear", "layer/linear/absorb.bf16"
KERNELS = """
import numpy, torch, triton, triton.language as tl

@triton.jit
def nothing(scratch):
    tl.store(scratch, 0.0)

@triton.jit
def move(source, target, count, factor, TOUCHES: tl.constexpr):
    at = 256 * tl.program_id(0) + tl.arange(0, 256)
    value = tl.load(source + at, at < count)
    tl.store(target + at, value * factor if TOUCHES else value, at < count)

def moved(source, touches=False):
    target = torch.empty(source.shape, dtype=source.dtype, device="cuda")
    move[triton.cdiv(source.numel(), 256),](source.contiguous(), target, source.numel(), 1.0, touches)
    return target

@triton.jit
def multiply(x, w, parts, heads, columns, depth, SPAN: tl.constexpr):
    row, column, split = tl.program_id(0), 16 * tl.program_id(1) + tl.arange(0, 16), tl.program_id(2)
    at = SPAN * split + tl.arange(0, SPAN)
    is_inside = (column[:, None] < columns) & (at < depth)
    weights = tl.load(w + (row % heads * columns + column[:, None]) * depth + at, is_inside, 0.0).to(tl.float32)
    total = tl.sum(weights * tl.load(x + row * depth + at, at < depth, 0.0).to(tl.float32), 1)
    tl.store(parts + (split * tl.num_programs(0) + row) * columns + column, total, column < columns)

def in_splits(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (rows, heads, depth), columns = x.shape, w.shape[1]
    parts = x.new_zeros(triton.cdiv(depth, 64), rows, heads, columns, dtype=torch.float32)
    grid = rows * heads, triton.cdiv(columns, 16), len(parts)
    multiply[grid](x.contiguous(), w.contiguous(), parts, heads, columns, depth, 64)
    return parts

as_operator = torch.library.custom_op("own::in_splits", in_splits, mutates_args=())

def on_host(x, w):
    return torch.einsum("rhd,hcd->rhc", x.float(), w.float())

def in_numpy(x, w):
    return numpy.einsum("rhd,hcd->rhc", x.float().cpu().numpy(), w.float().cpu().numpy())

def run(x, w, out):
    {}
"""


@pytest.mark.parametrize(
    "body",
    [
        "return in_splits(2 * x.float(), w).sum(0) * 0.5",
        "with torch.inference_mode(): out.copy_(as_operator(x.reshape(x.shape), w).to(torch.float64).sum(0))",
    ],
)
def test_a_wrapper_may_cast_scale_and_reduce(body):
    assert_conforms(written(OP, "triton", KERNELS.format(body)), CASE)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("nothing[1,](torch.zeros(1)); return on_host(x, w)", "the host computed it (bmm"),
        ("return moved(on_host(x, w))", "the host computed it (bmm"),
        ("return moved(on_host(x, w), touches=True)", "the host did"),
        ("return on_host(moved(x), moved(w))", "the host did"),
        ("out.copy_(in_splits(x, w)[0]); out[:1], out[1:] = on_host(x, w).split([1, len(x) - 1])", "the host computed"),
        ("return on_host(x, w) + 0 * in_splits(x, w)[0]", "the host computed it"),
        ("return moved(torch.from_numpy(in_numpy(x, w)), touches=True)", "code outside torch"),
        ("wide = in_splits(x, w)[0]; wide.numpy()[:] = in_numpy(x, w); return wide", "code outside torch"),
    ],
)
def test_a_result_from_the_host_gets_no_verdict(body, words):
    report = check(written(OP, "triton", KERNELS.format(body)), CASE)
    assert report.verdict == "inconclusive" and words in str(report), str(report)


SCATTER = """
import torch, triton, triton.language as tl

@triton.jit
def put(values, cache, starts):
    at = tl.arange(0, 1024)
    codes = tl.load(values + 576 * tl.program_id(0) + at, at < 576, 0.0).to(tl.float8e4nv)
    tl.store(cache + tl.load(starts + tl.program_id(0)) + at, codes.to(tl.uint8, bitcast=True), at < 576)

def run(entries, slots, cache, page_size, k_scale):
    values, slots = (entries[slots >= 0].float() / k_scale).clamp(-448, 448), slots[slots >= 0]
    put[len(slots),](values{}, cache, slots // page_size * cache.stride(0) + slots % page_size * 576)
"""


@pytest.mark.parametrize(("cast", "verdict"), [("", "pass"), (".to(torch.float8_e4m3fn)", "inconclusive")])
def test_a_launch_that_only_scatters_the_codes_of_the_host_gets_no_verdict(cast, verdict):
    report = check(written("fp8/cache", "triton", SCATTER.format(cast), "card = 'h100'"), "fp8/cache/e4m3.bf16")
    assert report.verdict == verdict, str(report)
