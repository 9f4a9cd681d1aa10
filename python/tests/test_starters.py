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


@pytest.mark.parametrize(
    ("op", "case", "correct", "injected"),
    [
        ("v41/cache", "indexer", "below % 2 == 0, below, above", "below % 2 == 0, above, above"),
        ("v41/attention", "v4.1", "[pairs & 15, pairs >> 4]", "[pairs >> 4, pairs & 15]"),
        ("v41/compress", "ratio-2", "logits.softmax(0)", "logits.sigmoid()"),
        ("v41/scores", "4-heads", ".relu()", ""),
        ("v41/blocks", "ragged", "maxima[-1] = torch.inf", "pass"),
        ("v41/blocks", "ragged", ".amax(1)", ".logsumexp(1)"),
        ("v41/topk", "every-tail", "keys >= lengths[:, None]", "keys >= lengths[:, None] - 1"),
        (
            "v41/matmul",
            "whole-tiles",
            "scales.float().repeat_interleave(32, 0)[",
            "scales.float().roll(1, 0).repeat_interleave(32, 0)[",
        ),
        ("hc/late_pre", "narrow", "earlier_pre[..., None] * x", "pre[..., None] * x"),
        ("hc/late_post_pre", "narrow", "earlier_pre[..., None] * x", "own[0][..., None] * x"),
        ("engram/hash", "images", ".flatten(1) + offsets", ".flatten(1) + offsets + 1"),
        ("engram/hash", "images", ".cumsum(1) > 0", ""),
        ("engram/lookup", "one-shard-of-three", "own < len(table)", "own < len(table) - 1"),
        ("engram/gate", "narrow", ".copysign(dots)", ""),
    ],
)
def test_a_bug_in_an_operation_of_v41_fails(op, case, correct, injected):
    report = check(starter(op, "python", [(correct, injected)]), f"{op}/{case}.bf16")
    assert report.verdict == "fail" and "Traceback" not in str(report), report
