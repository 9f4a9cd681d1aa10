"""The emulated GPU, by each of its three routes. Each needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import written

from dsconform.testing import check

ON_CARD = Path(__file__).with_name("on_card")
PROGRAM = os.environ.get("DSCONFORM", "dsconform")


def run(*command):
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return finished.returncode, finished.stdout


def under_pytest(file, *flags):
    return run(sys.executable, "-m", "pytest", "--dsconform-card", "h100", "-pno:cacheprovider", ON_CARD / file, *flags)


def test_unchanged_tests_run():
    code, text = under_pytest("sound.py")
    assert code == 0 and "9 passed" in text and "scale<64>" in text, text


def test_a_fault_fails_its_own_test_and_a_gap_is_no_pass():
    code, text = under_pytest("troubled.py")
    assert code == 1 and "1 failed, 1 passed, 1 inconclusive" in text and "kernels.py:13" in text, text
    code, text = under_pytest("troubled.py", "-k", "gap", "--numprocesses", "1")
    assert code == 2 and "lacks `cuTexObjectCreate`" in text, text


def test_a_missing_synchronisation_fails():
    code, text = under_pytest("streams.py", "-rf")
    failed = [line for line in text.splitlines() if line.startswith("FAILED")]
    assert code == 1 and "6 failed, 7 passed, 1 inconclusive" in text and all("[racy]" in own for own in failed), text
    assert "`add` on stream" in text and "the host writes" in text, text


def test_a_block_after_torch_was_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ON_CARD), prepend=":")
    Path("script.py").write_text("""
import torch
from kernels import last_block_wins
import dsconform

with dsconform.emulate("a100") as gpu:
    out = torch.empty(1, dtype=torch.int32, device="cuda")
    last_block_wins[(1,)](out)
print(torch.cuda.get_device_capability(), [own["name"] for own in gpu.summary().kernels])
with dsconform.emulate("a100"):
    last_block_wins[(2,)](out)
""")
    code, text = run(sys.executable, "script.py")
    assert code == 1 and "(8, 0) ['last_block_wins']" in text and "KernelFault: `last_block_wins`: race" in text, text


def test_plain_cuda_programs():
    nvcc = [sys.executable, "-m", "dsconform.nvcc", "-arch=sm_90", ON_CARD / "scale.cu"]
    assert run(PROGRAM, "emulate", *nvcc)[0] == 0
    code, text = run(PROGRAM, "emulate", "./a.out")
    assert code == 0 and "scaling 100 values" in text, text
    result = dsconform_json("./a.out", "too-many")
    assert result["verdict"] == "fail" and result["exit_code"] == 0
    assert "scale.cu:11, inlined at" in result["faults"][0] and "scale.cu:17" in result["faults"][0]
    without_ptx = [PROGRAM, "emulate", "env", "-u", "NVCC_APPEND_FLAGS", *nvcc[:3], "-cudart=shared", nvcc[-1]]
    for build, words in ([*without_ptx, "-gencode=arch=compute_90,code=sm_90"], "no PTX"), (nvcc, "statically"):
        assert run(*build)[0] == 0
        code, text = run(PROGRAM, "emulate", "./a.out")
        assert code == 2 and words in text, text


def dsconform_json(*command):
    return json.loads(subprocess.run([PROGRAM, "--json", "emulate", *command], capture_output=True, check=False).stdout)


@pytest.mark.parametrize(("command", "expected"), [(["sh", "-c", "exit 5"], 5), (["./absent"], 2)])
def test_the_exit_code_is_the_programs(command, expected):
    assert run(PROGRAM, "emulate", "--", *command)[0] == expected


def test_the_stand_in_is_never_reported_as_a_gpu():
    code, text = run(PROGRAM, "emulate", "--", PROGRAM, "check", "hc/head", "--backend", "gpu")
    assert code == 2 and "emulated GPU in place of a real one" in text, text


def test_a_candidate_may_use_streams_pinned_memory_custom_operators_and_the_compiler():
    source = """
import torch

@torch.compile
def fused(x, residual, weight, scales, epsilon):
    total = x.float() * scales[0] + residual.float() * scales[1]
    return (total * (total.square().mean(-1, True) + epsilon).rsqrt() * weight).to(x.dtype), total.to(x.dtype)

@torch.library.custom_op("own::copy", mutates_args=(), device_types="cuda")
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

def run(x, residual, weight, x_scale, residual_scale, epsilon):
    scales = torch.tensor([x_scale, residual_scale], pin_memory=True).cuda(non_blocking=True)
    torch.cuda.current_stream().synchronize()
    return dict(zip(["out", "residual_out"], fused(copied(x), residual, weight, scales, epsilon)))
"""
    report = check(written("fp16/add_norm", "launcher", source), "fp16/add_norm/narrow.bf16")
    assert report.verdict == "pass", report
