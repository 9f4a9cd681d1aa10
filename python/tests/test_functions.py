"""How a Python function is called, and what its misdeeds cost."""

import pytest
from conftest import dsconform, written

from dsconform.testing import assert_conforms, check

OP = "layer/linear"
FUNCTION = """
import ctypes, os, sys, time, torch, dsconform

def run(x, w):
    if x.dtype == torch.float16:
        {}
    return torch.einsum("rhd,hcd->rhc", x.float(), w.float())
"""


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        ("ctypes.string_at(0)", "own.py"),
        ("sys.exit(0)", "ended with exit status: 0"),
        ("input()", "EOFError"),
        ("x.zero_()", "input `x` was changed"),
        ("return x, w", "got a tuple"),
        ("return {'out': x[:1]}", "must be a tensor of shape"),
        ("raise NotImplementedError", "own.py:6"),
    ],
)
def test_a_misdeed_fails_its_own_case(misdeed, words):
    report = check(written(OP, "python", FUNCTION.format(misdeed)), f"{OP}/absorb.fp16", f"{OP}/absorb.bf16")
    assert {case.name[-4:]: case.verdict for case in report.cases} == {"bf16": "pass", "fp16": "fail"}
    assert words in str(report)


NORM = """
import torch

def run(x, residual, weight, x_scale, residual_scale, epsilon):
    total = x_scale * x.float() + residual_scale * residual.float()
    out = weight * total * torch.rsqrt(total.square().mean(-1, keepdim=True) + epsilon)
    {}
    return {{"out": out, "residual_out": total}}
"""


@pytest.mark.parametrize(
    ("line", "hints"),
    [("x.copy_(out)", ["in_place"]), ("out *= 1 + 1.4e-4", ["`rounds`"]), ("out *= 1.1", [])],
)
def test_a_failure_hints_at_a_declaration_only_if_one_could_explain_it(line, hints):
    report = check(written("fp16/add_norm", "python", NORM.format(line)), "fp16/add_norm/v2-lite.bf16")
    assert report.verdict == "fail", str(report)
    assert [hint for hint in ["in_place", "`rounds`"] if hint in str(report)] == hints, str(report)


def test_a_timeout_is_inconclusive():
    report = check(written(OP, "python", FUNCTION.format("time.sleep(1000)"), "timeout = 1"), f"{OP}/absorb.fp16")
    assert report.verdict == "inconclusive" and "no answer in 1 s" in str(report)


def test_printing_is_harmless_and_declining_skips():
    noise = "print('@dsconform {}', end=''); os.write(1, b'\\xff'); raise dsconform.Unsupported('no fp16')"
    report = assert_conforms(written(OP, "python", FUNCTION.format(noise)))
    assert set(report.skipped.values()) == {"no fp16"}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def run(x, weight): ...", "takes `weight`, which is not a name of this operation"),
        ("import absent", "No module named 'absent'"),
    ],
)
def test_a_function_that_cannot_be_called_gives_no_verdict(source, words):
    with pytest.raises(AssertionError, match=f"(?s)inconclusive.*{words}"):
        assert_conforms(written(OP, "python", source))


PREPARED = """
import time, torch

seen = []

def prepare(x, w, total):
    assert (any(total is own for own in seen) or total.ne(0).all()) and total.shape[0] == len(x)
    seen.append(total)
    time.sleep(0.05)
    return {"wide": w.float()}

def run(x, wide, total, out):
    total.copy_(torch.einsum("rhd,hcd->rhc", x.float(), wide))
    out.copy_(total)
"""


def test_preparation_and_workspaces_serve_a_check_and_a_benchmark():
    keys = "prepare = 'own.py:prepare'\nworkspaces.total = { dtype = 'fp32', shape = ['rows', 'heads', 'columns'] }"
    manifest = written(OP, "python", PREPARED, keys)
    assert_conforms(manifest)
    result = dsconform("bench", "--candidate", manifest, "absorb.bf16")
    assert result["verdict"] == "pass", result
    assert {(timing["backend"], len(timing["rounds"])) for timing in result["timings"]} == {("candidate", 12)}
