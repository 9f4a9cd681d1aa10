"""The examples, on whichever of their engines are installed. Each must fail just as it is known to."""

import importlib.util
import os
from pathlib import Path

import pytest

from dsconform.testing import check

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.toml"))
TOO_NOISY = {"sglang_mla_decode": ["mla/decode/length-1025-with-features-3.bf16"]}


@pytest.mark.parametrize("example", EXAMPLES, ids=[example.stem for example in EXAMPLES])
def test_an_example_shows_what_the_manual_says(example, monkeypatch):
    engine = example.stem.partition("_")[0]
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"{engine} is not installed")
    glue = example.with_suffix(".py")
    if glue.exists() and "vllm_rebuilt" in glue.read_text() and "VLLM_SOURCE" not in os.environ:
        pytest.skip("vLLM's source is not here")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    known = example.with_suffix(".known.txt")
    report = check(example, flags=["--no-diagnosis", *(["--expect-fail", known] if known.exists() else [])])
    unjudged = TOO_NOISY.get(example.stem, [])
    assert [case.name for case in report.cases if case.verdict != "pass"] == unjudged, report
    assert report.verdict == ("inconclusive" if unjudged else "pass") and len(report.cases) > 30, report
