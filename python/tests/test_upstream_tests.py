"""vLLM's own kernel tests, unedited, on the emulated GPU. `VLLM_SOURCE` names its unpacked source package."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif("VLLM_SOURCE" not in os.environ, reason="vLLM's source is not here")

DECODE = "attention/test_triton_decode_attention.py::test_decode_attention[16-16384-512-576-8-32-1025-3]"
SUBSETS = {
    "decode": (
        [DECODE, "attention/test_triton_decode_attention.py::test_decode_attention_fp8[16-16384-128-128-8-32-1025-3]"],
        2,
    ),
    "pack": (["attention/test_pack_unpack_triton.py"], 8),
    "norm": (["core/test_fused_q_kv_rmsnorm.py", "-k", "packed or (correctness and (dtype0-17 or dtype1-17))"], 4),
}
# Loads an edited copy of one module in place of the wheel's.
PLANT = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "vllm.v1.attention.ops.triton_decode_attention":
            return importlib.util.spec_from_file_location(name, {!r})

sys.meta_path.insert(0, Finder())
"""


def run(*arguments):
    folder = Path(os.environ["VLLM_SOURCE"], "tests", "kernels")
    command = [sys.executable, "-m", "pytest", "--dsconform-card=h100", *arguments]
    finished = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    return finished.returncode, finished.stdout


@pytest.mark.parametrize("name", SUBSETS)
def test_a_file_passes(name):
    arguments, count = SUBSETS[name]
    code, text = run(*arguments)
    assert code == 0 and f"{count} passed" in text and "warp instructions" in text, text


def test_a_planted_race_is_reported(tmp_path, monkeypatch):
    """Every head stores its log-sum-exp to one place."""
    original = Path(importlib.util.find_spec("vllm").origin).parent / "v1/attention/ops/triton_decode_attention.py"
    right, wrong = "lse + cur_batch * stride_lse_bs + cur_head,", "lse + cur_batch * stride_lse_bs,"
    assert right in original.read_text()
    (tmp_path / "edited.py").write_text(original.read_text().replace(right, wrong))
    (tmp_path / "plant.py").write_text(PLANT.format(str(tmp_path / "edited.py")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    code, text = run("-pplant", DECODE)
    assert code == 1 and "race" in text and "edited.py:" in text, text
