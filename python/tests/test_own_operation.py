"""Manifests with `reference` and `inputs`. Each run starts two Pythons, so a run tests many things."""

import sys
from pathlib import Path

import pytest
import torch
from conftest import dsconform

from dsconform.own import UnusableError, cases
from dsconform.testing import assert_conforms, check

EXAMPLES = Path(__file__).parents[2] / "examples/own"
SOURCE = """
import torch

def reference(x, residual, weight, axis, out_dtype, floor, bias):
    residual += x
    return (residual.float() * weight).clamp(min=floor).to(out_dtype), x.argmax(axis)

def inputs(seed):
    settings = dict(axis=-1, out_dtype=torch.float16, floor=-torch.inf, bias=None, weight=torch.tensor(0.3))
    for bug in BUGS:
        x, residual = torch.randn(24, 6).bfloat16().T, torch.randn(6, 2, 24).bfloat16()[:, 0]
        yield bug, settings | dict(x=x, residual=residual, bug=bug)
    yield settings | dict(x=x[:0], residual=residual[:0], bug="none")

kept = {}

def run(x, residual, weight, axis, out_dtype, floor, bias, bug):
    assert (axis, floor, bias) == (-1, -torch.inf, None) and (x.stride() == (1, 6) or not len(x))
    if bug == "cached":
        x = kept.setdefault(x.data_ptr(), x.clone())
    residual += x
    if bug == "stray":
        residual.as_strided([1], [1], residual.storage_offset() + 24).zero_()
    if bug == "input":
        x[2, 3] = 0
    return (residual.float() * weight * (1.05 if bug == "scale" else 1)).to(out_dtype), x.argmax(axis).int()
"""
MANIFEST = 'reference = "fused.py:reference"\ninputs = "fused.py:inputs"\n'


def written(*bugs, keys='python = "fused.py:run"'):
    Path("fused.py").write_text(f"BUGS = {bugs}\n{SOURCE}")
    Path("fused.toml").write_text(MANIFEST + keys)
    return "fused.toml"


def test_each_kind_of_bug_fails_its_own_case_and_replays():
    manifest = written("cached", "none", "scale", "stray", "input")
    report = check(manifest, flags=["--save-failures", "saved"])
    details = {case.name.removeprefix("own/fused/"): case.details for case in report.cases if case.verdict != "pass"}
    assert {"none.bf16", "case-5.bf16"} <= {case.name.removeprefix("own/fused/") for case in report.cases} - {*details}
    assert "systematic relative error" in details["scale.bf16"] and "It is a scale of 1.0" in details["scale.bf16"]
    assert "output `residual` was written 1 elements past the end of row 0" in details["stray.bf16"]
    assert "input `x` was changed at element 3 of row 2" in details["input.bf16"]
    assert "cached-after-other-values.bf16" in details
    replayed = check(manifest, flags=["--replay", *Path("saved").glob("*scale*")])
    assert replayed.verdict == "fail" and "It is a scale of 1.0" in str(replayed)


def test_an_operation_in_place_is_timed_through_the_protocol():
    command = f'command = ["{sys.executable}", "-m", "dsconform.candidate", "fused.py:run"]'
    result = dsconform("bench", "--candidate", written("none", keys=command), "--no-history", "-o", "out")
    assert result["verdict"] == "pass", result
    assert [timing["name"] for timing in result["timings"]] == ["own/fused/none.bf16"]


@pytest.mark.parametrize("example", ["add_norm.toml", "add_norm_cuda.toml"])
def test_triton_and_cuda_kernels_pass_on_the_emulator(example):
    pytest.importorskip("triton")
    assert len(assert_conforms(EXAMPLES / example, "odd-width.bf16").cases) == 1


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (lambda seed: iter(()), "no case"),
        (lambda seed: iter(lambda: {"x": torch.ones(1)}, None), "must end within 1000 cases"),
        (lambda seed: None, "must yield a dict"),
        (lambda seed: [[torch.ones(1)]], "a case is a dict"),
        (lambda seed: [{"x": [torch.ones(1)]}], "`x` holds a Tensor"),
        (lambda seed: [{"threads": 4}], "cannot have the name 'threads'"),
    ],
)
def test_unusable_inputs_are_named(inputs, words):
    with pytest.raises(UnusableError, match=words):
        cases.drawn(inputs, 0)


def test_an_error_in_the_reference_is_no_verdict_on_the_kernel():
    manifest = written("none")
    Path("fused.py").write_text(Path("fused.py").read_text().replace("clamp(min", "clamp(least"))
    report = check(manifest)
    assert report.verdict == "inconclusive" and "on the case `none`: TypeError" in str(report), report
    assert "fused.py:7" in str(report)
