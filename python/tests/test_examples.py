"""The examples, on whichever of their engines are installed. Each must fail just as it is known to."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dsconform.testing import check

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.toml"))
# Each shape costs a compilation, and a block's tensor core does much work for few results.
BLACKWELL = [
    ("deep_gemm_matmul", "rows=1,experts=1,columns=136,depth=384,scales=powers-of-two"),
    ("deep_gemm_matmul", "rows=600,experts=2,columns=512,depth=1024,operands=fp4,scales=powers-of-two"),
    ("deep_gemm_scores", "batch=3,length=1500,queries=3,heads=64"),
    ("deep_gemm_hc_pre", "tokens=5,hidden=4096"),
    ("deep_gemm_hc_late_pre", "tokens=5,hidden=5120"),
    ("tokenspeed_mla_decode", "batch=2,length=200,queries=2,heads=128,page_size=64"),
    ("tokenspeed_mla_decode", "batch=2,length=200,heads=16,page_size=64,cache=e4m3"),
]
HOPPER = [
    ("deep_gemm_grouped", "rows=300,experts=2,columns=256,depth=384"),
    ("deep_gemm_paged_scores", "batch=3,length=700,heads=64"),
]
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


@pytest.mark.parametrize(
    ("folder", "name", "shape"), [*(("blackwell", *own) for own in BLACKWELL), *(("hopper", *own) for own in HOPPER)]
)
def test_a_kernel_for_one_architecture_passes(folder, name, shape, monkeypatch):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vllm is not installed")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    report = check(EXAMPLES[0].parent / folder / f"{name}.toml", flags=["--shape", f"{shape},dtype=bf16"])
    assert [case.verdict for case in report.cases] == ["pass"], report


def test_tilelang_and_cute_dsl_agree_on_the_layouts_of_tensor_memory():
    if not all(map(importlib.util.find_spec, ["tilelang", "quack"])):
        pytest.skip("tilelang and quack, which vllm brings, are not installed")
    tests = Path(__file__).parent / "on_card" / "blackwell.py"
    subprocess.run([sys.executable, "-m", "pytest", "--dsconform-card=b200", "-pno:cacheprovider", tests], check=True)
