"""Triton's usual ways, on the emulator."""

import shutil

import pytest
from conftest import dsconform, starter, written

from dsconform.program import find_program
from dsconform.testing import assert_conforms, check

PRODUCT = """
import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = triton.runtime.driver.active.get_active_torch_device()
assert torch.cuda.get_device_capability()[0] >= 8

@triton.autotune([triton.Config({"SPARE": spare}) for spare in (0, 1)], key=[])
@triton.jit
def product(x, w, out, rows, columns, depth, SPARE: tl.constexpr):
    row, column = 16 * tl.program_id(0), 32 * tl.program_id(1)
    total = tl.zeros((16, 32), tl.float32)
    for start in range(0, depth, 64):
        total += tl.dot(x.load([row, start]), w.load([column, start]).T)
    row, column = row + tl.arange(0, 16)[:, None], column + tl.arange(0, 32)
    tl.store(out + row * columns + column, total, (row < rows) & (column < columns))

@triton.jit
def double(values):
    at = values + 8 * tl.program_id(0) + tl.arange(0, 8)
    tl.store(at, 2 * tl.load(at))

def run(x, w, rows, columns, depth):
    assert x.is_cuda and x.device == DEVICE and x.device.type == "cuda"
    heads = [torch.empty(rows, columns, device="cuda") for _ in w]
    with torch.cuda.device(x.device):
        for head, out in enumerate(heads):
            tiles = TensorDescriptor.from_tensor(x[:, head], [16, 64]), TensorDescriptor.from_tensor(w[head], [32, 64])
            product[triton.cdiv(rows, 16), triton.cdiv(columns, 32)](*tiles, out, rows, columns, depth)
            double[out.numel() // 8,](out)
    return torch.stack(heads, 1).cuda() * torch.tensor(0.5).to(DEVICE)
"""


@pytest.mark.parametrize("card", ["a100", "h100", "b200"])
def test_a_wrapper_that_expects_a_gpu_runs(card):
    manifest = written("layer/linear", "triton", PRODUCT, f"card = '{card}'\nsupports = 'dtype == \"bf16\"'")
    assert_conforms(manifest, "/absorb.", "/after-", "/features-")


@pytest.mark.parametrize(
    ("wrong", "words"),
    [("column, total + SPARE,", "expected"), ("column + 99999999 * SPARE, total,", "out-of-bounds")],
)
def test_one_case_meets_every_configuration_of_an_autotuner_and_names_the_wrong_one(wrong, words):
    manifest = written("layer/linear", "triton", PRODUCT.replace("column, total,", wrong))
    for seed in "01":
        report = check(manifest, "layer/linear/absorb.bf16", flags=["--no-diagnosis", "--seed", seed])
        assert report.verdict == "fail" and words in str(report) and "`product` with SPARE: 1" in str(report)


def test_a_fallback_does_not_pass_for_the_kernel():
    manifest = starter("layer/linear")
    manifest.write_text(manifest.read_text().replace("python =", "triton ="))
    assert {case.verdict for case in check(manifest).cases} == {"inconclusive"}


def test_a_launch_under_python_is_pointed_to_triton():
    manifest = starter("mla/merge", "triton")
    manifest.write_text(manifest.read_text().replace("triton =", "python ="))
    assert "Write `triton =`" in str(check(manifest, "far-below-zero.bf16"))


def test_a_missing_mask_is_out_of_bounds_even_if_the_wrapper_hides_it():
    hidden = "    import contextlib\n    with contextlib.suppress(Exception): add_norm[tokens,]("
    edits = [("weight + channel, inside)", "weight + channel)"), ("    add_norm[tokens,](", hidden)]
    report = check(starter("fp16/add_norm", "triton", edits), "136-wide.bf16")
    assert report.verdict == "fail"
    assert "out-of-bounds" in str(report) and "`weight`" in str(report) and "fp16_add_norm_triton.py:" in str(report)


WRITER = """
import torch, triton, triton.language as tl

@triton.jit
def write(values, slots, cache):
    token, channel = tl.program_id(0), tl.arange(0, 1024)
    slot = tl.load(slots + token).to(tl.int64)
    is_due = (channel < 576) & (slot >= 0)
    codes = tl.load(values + token * 576 + channel, is_due, 0.0).to(tl.float8e4nv)
    tl.store(cache + slot * 576 + channel, codes.to(tl.uint8, bitcast=True), is_due)

def run(entries, slots, cache, k_scale):
    write[len(slots),]((entries.float() / k_scale).clamp(-448, 448), slots, cache)
"""


def test_an_offset_of_32_bits_fails_on_far_pages_alone():
    keys = "supports = \"layout == 'e4m3'\""
    assert not assert_conforms(written("fp8/cache", "triton", WRITER, keys)).remarks[1:]
    report = check(written("fp8/cache", "triton", WRITER.replace("int64", "int32"), keys))
    assert {case.verdict for case in report.cases} == {"pass", "fail"}
    assert "out-of-bounds" in str(report)


def test_it_is_counted_and_never_timed():
    result = dsconform("bench", "--candidate", str(starter("fp16/add_norm", "triton")))
    assert (result["verdict"], result["timings"]) == ("pass", [])
    assert result["counters"][0]["sectors_written"] == 2 * 5 * 7168 * 2 // 32


def test_it_runs_without_the_emulated_gpu_as_after_cargo_install(tmp_path, monkeypatch):
    monkeypatch.setenv("DSCONFORM", shutil.copy(find_program(), tmp_path))
    pretending = "import torch\nassert not torch.cuda.is_available() and torch.ones(1).is_cuda\nimport triton\n"
    manifest = starter("fp16/add_norm", "triton", [("import triton\n", pretending)])
    assert assert_conforms(manifest, "fp16/add_norm/narrow.bf16", "fp16/add_norm/outliers.fp16").cases
