"""The examples, on whichever of their engines are installed. Each must fail just as it is known to."""

import importlib.util
from pathlib import Path

import pytest

from dsconform.testing import assert_conforms

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.toml"))


@pytest.mark.parametrize("example", EXAMPLES, ids=[example.stem for example in EXAMPLES])
def test_an_example_shows_what_the_manual_says(example, monkeypatch):
    engine = example.stem.partition("_")[0]
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"{engine} is not installed")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    known = example.with_suffix(".known.txt")
    assert len(assert_conforms(example, flags=["--expect-fail", known] if known.exists() else []).cases) > 30
