"""Triton kernels that work in place, need aligned tensors, print and assert."""

import pytest
from conftest import dsconform, starter, written

from dsconform.testing import assert_conforms, check

OP, CASE = "fp16/add_norm", "fp16/add_norm/strided-odd-width.bf16"
IN_PLACE = "[conventions]\nin_place = { out = 'x', residual_out = 'residual' }\n"
NORM = """
import torch, triton, triton.language as tl

@triton.jit(debug=True)
def add_norm(x, residual, weight, x_stride, residual_stride, hidden, x_scale, residual_scale, epsilon):
    at = tl.arange(0, 4096)
    x += tl.program_id(0) * x_stride + at
    residual += tl.program_id(0) * residual_stride + at
    inside = at < hidden
    total = x_scale * tl.load(x, inside, 0).to(tl.float32)
    total += residual_scale * tl.load(residual, inside, 0).to(tl.float32)
    # in the kernel
    tl.store(residual, total, inside)
    tl.store(x, total * tl.rsqrt(tl.sum(total * total) / hidden + epsilon) * tl.load(weight + at, inside), inside)

def run(x, residual, weight, tokens, hidden, x_scale, residual_scale, epsilon):
    # on the host
    add_norm[tokens,](x, residual, weight, x.stride(0), residual.stride(0), hidden, x_scale, residual_scale, epsilon)
    return x
"""


def norm(keys, kernel="", host=""):
    source = NORM.replace("# in the kernel", kernel).replace("# on the host", host)
    return written(OP, "triton", source, keys)


def test_a_kernel_in_place_passes_on_aligned_tensors():
    aligned = "assert not any(own.data_ptr() % 256 for own in (x, x[1], residual, weight))"
    assert "in place" in str(assert_conforms(norm(IN_PLACE + "alignment = 256", host=aligned), CASE))
    assert check(norm(IN_PLACE, host=aligned), CASE).verdict == "fail"


def test_in_place_excuses_neither_a_wrong_value_nor_a_fallback():
    assert check(norm(IN_PLACE, kernel="total *= 1.02"), CASE, flags=["--no-diagnosis"]).verdict == "fail"
    fallback = (
        "total = x_scale * x.float() + residual_scale * residual.float(); residual.copy_(total); "
        "x.copy_(total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon) * weight); "
        "x, residual = x.clone(), residual.clone()"
    )
    manifest = norm("returns = '_'\n" + IN_PLACE, host=fallback)
    assert "does not come from its launches" in str(check(manifest, CASE))


@pytest.mark.parametrize(("least", "verdict"), [(0, "pass"), (99999, "fail")])
def test_a_kernel_prints_and_asserts(least, verdict, capfd):
    lines = f"tl.device_print('width', hidden); tl.device_assert(hidden > {least}, 'too narrow')"
    report = dsconform("check", CASE, "--candidate", norm(IN_PLACE, kernel=lines))
    assert report["verdict"] == verdict and "pid (0, 0, 0) idx () width: " in capfd.readouterr().err
    assert ("`too narrow` at" in str(report) and "own.py:12" in str(report)) == (verdict == "fail")


UNFENCED = (
    "{ .reg .pred p; .shared .align 16 .b8 tile[16]; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; "
    "@p st.shared.v4.b32 [tile], {0, 0, 0, 0}; @p cp.async.bulk.global.shared::cta.bulk_group [$1], [tile], 16; "
    "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; }"
)


def test_a_hazard_in_a_launch_fails_unless_it_is_waived():
    line = f"tl.inline_asm_elementwise('{UNFENCED}', '=r,l', [spare], tl.int32, False, 1)"
    source = NORM.replace("# in the kernel", line).replace("add_norm(x,", "add_norm(spare, x,")
    source = source.replace("[tokens,](", "[tokens,](torch.empty(4), ")
    report = check(written(OP, "triton", source, IN_PLACE), CASE)
    assert report.verdict == "fail" and "`missing-proxy-fence`" in str(report) and "values are right" in str(report)
    waiver = "waivers = [{ hazard = 'missing-proxy-fence', at = 'own.py:12', reason = 'Nothing reads it.' }]"
    assert "is waived: Nothing reads it." in str(
        assert_conforms(written(OP, "triton", source, IN_PLACE + waiver), CASE)
    )


@pytest.mark.parametrize(("edit", "verdict"), [("", "pass"), ("; state.zero_()", "fail")])
def test_an_output_in_place_keeps_the_input_where_nothing_is_written(edit, verdict):
    edits = [("rings = state.clone()", "rings = state.clone()" + edit)]
    manifest = starter("v41/compress", "python", edits, "conventions.in_place = { state_out = 'state' }")
    assert check(manifest, "v41/compress/ratio-2.bf16").verdict == verdict
