"""Every starter passes, and a bug injected in one is caught and named."""

import pytest
from conftest import dsconform, starter

from dsconform.testing import assert_conforms, check

KERNELS = [(op, "triton") for op in ("routing/topk", "mla/merge", "fp16/add_norm")]
KERNELS += [(op, "cuda") for op in ("hc/post", "fp16/add_norm")]


@pytest.mark.parametrize(("op", "language"), [(op["name"], "python") for op in dsconform("list")["ops"]] + KERNELS)
def test_a_starter_passes(op, language):
    assert len(assert_conforms(starter(op, language)).cases) >= 6


@pytest.mark.parametrize(
    ("op", "language", "case", "correct", "injected", "fault"),
    [
        ("routing/topk", "python", "negative-bias.fp32", "-torch.inf)", "0.0)", "rejected-groups-rank-as-zero"),
        ("routing/topk", "triton", "v3.fp32", "scale * scores,", "scores,", "routed-scale-dropped"),
        ("rope/append", "python", "unequal-mscales.bf16", "(gain / all_dim)", "1.0", "rotary-amplitude-dropped"),
        ("hc/post", "cuda", "v4-flash.bf16", "(token * N + i) * N + j", "(token * N + j) * N + i", "comb-transposed"),
    ],
)
def test_an_injected_bug_is_named(op, language, case, correct, injected, fault):
    report = check(starter(op, language, [(correct, injected)]), f"{op}/{case}")
    assert (report.verdict, report.cases[0].faults[0]) == ("fail", fault)
    assert f"diagnosis: {fault}" in str(report)


def test_a_source_that_does_not_compile_gives_no_verdict():
    report = check(starter("hc/post", "cuda", [("float squares = 0;", "")]), "narrow.bf16")
    assert report.verdict == "inconclusive"
    assert "hc_post_cuda.cu(" in str(report)


def test_a_missing_barrier_is_a_race_at_its_source_line():
    report = check(starter("hc/post", "cuda", [("__syncthreads();", "")]), "v4-flash.bf16")
    assert report.verdict == "fail"
    assert "race" in str(report) and "hc_post_cuda.cu:" in str(report)
