"""`args`, `kwargs`, `grid` and `returns` call a function by its own parameter names, with no wrapper."""

from pathlib import Path

import pytest
from conftest import dsconform, written

from dsconform.testing import assert_conforms, check

ROUTER = """
import torch

def run(hidden_states, gating_output, topk, renormalize, scoring_func="softmax", routed_scaling_factor=1.0,
        e_score_correction_bias=None, indices_type=torch.int64, **unused):
    assert scoring_func == "sigmoid" and indices_type is torch.int32 and not unused
    scores = gating_output.float().sigmoid()
    biased = scores if e_score_correction_bias is None else scores + e_score_correction_bias
    ids = biased.topk(topk).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return routed_scaling_factor * weights, ids.to(indices_type), "workspace"
"""
ROUTER_KEYS = """
supports = ["groups == 1", "scoring == 'sigmoid'"]
args = ["None", "logits"]
returns = ["weights", "ids", "_"]

[kwargs]
topk = "top_k"
renormalize = "normalize"
scoring_func = "'sigmoid'"
routed_scaling_factor = "scale"
e_score_correction_bias = "bias"
indices_type = "torch.int32"
"""
LINEAR = "layer/linear"
ABSORB = f"{LINEAR}/absorb.bf16"
GEMM = """
import torch

def run(lhs, rhs, /, d=None, *, alpha=1.0, transposed):
    assert transposed is True and alpha == 1.0
    result = torch.einsum("rhd,hcd->rhc", lhs[0].float(), rhs.float()).flatten(1)
    return result if d is None else d.copy_(result)
"""
GEMM_KEYS = "kwargs = { lhs = ['x', 0.5], rhs = 'w', transposed = true }"


def test_a_router_with_vllms_signature_passes_and_a_wrong_binding_fails():
    passed = assert_conforms(written("routing/topk", "python", ROUTER, ROUTER_KEYS), "/features")
    wrong = ROUTER_KEYS.replace('"scale"', '"2 * scale"')
    report = check(written("routing/topk", "python", ROUTER, wrong), passed.cases[0].name, flags=["--no-diagnosis"])
    assert report.verdict == "fail" and "weights" in str(report)


@pytest.mark.parametrize("output", ["", ", d = 'out.flatten(1)'"], ids=["returned", "passed in"])
def test_an_output_may_have_its_axes_merged(output):
    assert_conforms(written(LINEAR, "python", GEMM, GEMM_KEYS.replace(" }", f"{output} }}")), ABSORB)


def test_a_setting_that_the_call_lacks_leaves_the_default():
    source = "import dsconform\ndef run(a, b, factor=3.0): raise dsconform.Unsupported(f'factor {factor}')"
    keys = "args = ['q', 'cache']\nkwargs.factor = 'k_scale'\nsupports = 'k_scale is none'"
    report = check(written("mla/decode", "python", source, keys), "mla/decode/128-heads.bf16")
    assert list(report.skipped.values()) == ["factor 3.0"]


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        ("torch:einsum", """args = ["'rhd,hcd->rhc'", "x.float()", "w.float()"]"""),
        ("torch:bmm", "args = ['x.float().transpose(0, 1)', 'w.float().mT']"),
        ("torch:ops.aten.bmm.default", "kwargs = { self = 'x.float().transpose(0, 1)', mat2 = 'w.float().mT' }"),
    ],
    ids=["star args", "builtin", "operator"],
)
def test_a_function_of_a_library_needs_no_file(function, keys):
    axes = "" if function == "torch:einsum" else "conventions.axes.out = ['heads', 'rows', 'columns']"
    Path("own.toml").write_text(f"op = '{LINEAR}'\npython = '{function}'\n{keys}\n{axes}")
    assert_conforms("own.toml", ABSORB)


def test_expressions_see_what_prepare_returns_and_are_benchmarked():
    source = GEMM + "\ndef prepare(w):\n    return {'wide': w.float()}\n"
    manifest = written(LINEAR, "python", source, "prepare = 'own.py:prepare'\n" + GEMM_KEYS.replace("'w'", "'wide'"))
    result = dsconform("bench", "--candidate", manifest, "absorb.bf16")
    assert result["verdict"] == "pass" and result["timings"], result


KERNEL = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK_N": 16}), triton.Config({"BLOCK_N": 32})], key=["N"])
@triton.heuristics({"BLOCK_K": lambda args: triton.next_power_of_2(args["K"])})
@triton.jit
def run(a_ptr, b_ptr, c_ptr, H, N, K, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    row = tl.program_id(0)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    a = tl.load(a_ptr + row * K + k, k < K, 0.0).to(tl.float32)
    b = tl.load(b_ptr + (row % H * N + n[:, None]) * K + k, (n[:, None] < N) & (k < K), 0.0).to(tl.float32)
    tl.store(c_ptr + row * N + n, tl.sum(a * b, 1), n < N)
"""
KERNEL_KEYS = """
grid = ["rows * heads", "cdiv(columns, BLOCK_N)"]
args = ["x.contiguous()", "w.contiguous()", "out"]
kwargs = { H = "heads", N = "columns", K = "x.shape[-1]" }
"""


def test_a_triton_kernel_is_launched_on_its_grid():
    assert_conforms(written(LINEAR, "triton", KERNEL, KERNEL_KEYS), ABSORB)
    report = check(written(LINEAR, "triton", KERNEL, KERNEL_KEYS.partition("]")[2]), ABSORB)
    assert report.verdict == "inconclusive" and "needs a `grid`" in str(report)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (GEMM_KEYS.replace("transposed", "transpose"), "no parameter `transpose`. Did you mean `transposed`?"),
        (GEMM_KEYS.replace("'w'", "'colums'"), "the operation has no `colums`. To pass a string"),
        (GEMM_KEYS.replace("'w'", "'w[:colums]'"), "Did you mean `columns`?"),
        (GEMM_KEYS.replace("'w'", "'w['"), "`kwargs.rhs`, `w[`, is not a Python expression"),
        ("args = ['x', 'w']", "takes `transposed`, which is not a name of this operation"),
        ("args = ['x', 'w', 'out', 1]", "takes 3 positional arguments, and `args` has 4"),
        (f"args = 'x'\n{GEMM_KEYS}", "both give run its `lhs`"),
        (f"returns = 'output'\n{GEMM_KEYS}", "the operation has no `output`. Did you mean `out`?"),
    ],
)
def test_a_binding_that_does_not_fit_gives_no_verdict(keys, words):
    report = check(written(LINEAR, "python", GEMM, keys), ABSORB)
    assert report.verdict == "inconclusive" and words in str(report), report


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (f"returns = ['out', '_']\n{GEMM_KEYS}", "returned 1 values, and `returns` lists 2"),
        (f"returns = 'x'\n{GEMM_KEYS}", "the outputs are ['out']; got ['x']"),
        (GEMM_KEYS.replace("'w'", "'w.nothing'"), "`kwargs.rhs`, `w.nothing`: AttributeError"),
    ],
)
def test_a_mistake_that_only_a_call_shows_fails_it(keys, words):
    report = check(written(LINEAR, "python", GEMM, keys), ABSORB)
    assert report.verdict == "fail" and words in str(report), report
