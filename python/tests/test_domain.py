"""Bugs that only a generated case shows, planted in the starters."""

import pytest
from conftest import starter

from dsconform.testing import check

TABLE = [
    ("hc/post", "cuda", "far-tokens", "const size_t token", "const int token"),
    ("fp16/add_norm", "triton", "far-tokens", "tl.program_id(0).to(tl.int64)", "tl.program_id(0)"),
    ("mla/decode", "python", "length-163840", "torch.arange(length, ", "torch.arange(min(length, 1 << 17), "),
    ("mla/sparse", "python", "features", "slots[slots >= 0]", "slots[: int((slots >= 0).cumprod(0).sum())]"),
    ("indexer/scores", "python", "features", "1 if q_scales is None else q_scales", "1"),
]


@pytest.mark.parametrize(("op", "language", "cases", "sound", "planted"), TABLE)
def test_a_bug_of_serving_sizes_and_features_is_caught(op, language, cases, sound, planted):
    report = check(starter(op, language, [(sound, planted)]), f"/{cases}", flags=["--no-diagnosis"])
    assert report.verdict == "fail", report
