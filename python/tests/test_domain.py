"""Bugs that only a generated case shows, injected in the starters."""

import pytest
from conftest import starter

from dsconform.testing import check

HALF_MULTIPLIER = "(groups * (1 / scales[..., None]).clamp(max=65504 if power_of_two else 1e38))"
LATER_KEYS = "key > last_seen[:, None, None]"
TABLE = [
    ("hc/post", "cuda", "far-tokens", "const size_t token", "const int token"),
    ("fp16/add_norm", "triton", "far-tokens", "tl.program_id(0).to(tl.int64)", "tl.program_id(0)"),
    ("mla/decode", "python", "length-163840", "torch.arange(length, ", "torch.arange(min(length, 1 << 17), "),
    ("mla/decode", "python", "length-163840", LATER_KEYS, f"({LATER_KEYS}) | (key // 16 == 7716)"),
    ("mla/sparse", "python", "features", "slots[slots >= 0]", "slots[: int((slots >= 0).cumprod(0).sum())]"),
    ("indexer/scores", "python", "features", "1 if q_scales is None else q_scales", "1"),
    ("mla/prefill", "python", "features", "is_later, -torch.inf", "is_later, -5e4 * softmax_scale"),
    ("mla/sparse", "python", "features", "logits.logsumexp(-1)", "logits.exp().sum(-1).log()"),
    ("moe/matmul", "python", "features", "x[rows] @", "x[rows].clamp(-65504, 65504) @"),
    ("fp8/quantize", "python", "features", "(groups / scales[..., None])", HALF_MULTIPLIER),
    ("routing/topk", "python", "experts-128-top_k-8", "scale * weights", "(scale + (top_k == 8)) * weights"),
]


@pytest.mark.parametrize(("op", "language", "cases", "correct", "injected"), TABLE)
def test_a_bug_of_serving_sizes_and_features_is_caught(op, language, cases, correct, injected):
    report = check(starter(op, language, [(correct, injected)]), f"/{cases}", flags=["--no-diagnosis"])
    assert report.verdict == "fail", report
