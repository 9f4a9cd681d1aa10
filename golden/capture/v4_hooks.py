"""Runs the hooks of `dsconform-capture` on vLLM's own V4 classes, for one prefill, and validates what they record.

    PYTHONPATH=python ~/.cache/dsconform/envs/vllm-0.35.0/bin/python golden/capture/v4_hooks.py PROGRAM

The exit code is not 0 unless both the unfused and the fused form of the layers pass.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from engines import Checkpoint, Job, vllm_runtime, vllm_v4

# isort: split
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v4.cpu.model import DeepseekV4ForCausalLM

from dsconform.capture.in_vllm import Worker
from dsconform.capture.plan import Plan
from engines.vllm_experts import running_experts
from models import V4_PUBLISHED_HEADS


def _post_and_pre(layer: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """Takes the place of the fused kernel, which needs a GPU."""
    streams = layer.hc_post(*arguments[:4])
    x, post, comb = layer.hc_pre(streams, *arguments[4:7])
    return streams, post, comb, x


def _capture(model: Path, folder: Path, is_fused: bool) -> None:
    job = Job(V4_PUBLISHED_HEADS, Checkpoint(V4_PUBLISHED_HEADS, model), torch.float32, {})
    with (
        torch.no_grad(),
        vllm_runtime.configured(job, DeepseekV4ForCausalLM) as settings,
        vllm_v4.without_compiled_ops(),
        running_experts(lambda _routing: None),
        set_forward_context({}, settings),
    ):
        network = vllm_runtime.load(settings, DeepseekV4ForCausalLM, job.checkpoint.weights)
        for layer in network.model.layers:
            layer.use_fused_mhc, layer.mhc_fused_post_pre.forward = is_fused, partial(_post_and_pre, layer)
        worker, tokens = Worker(), job.model.input_ids()
        worker.model_runner, worker.vllm_config = SimpleNamespace(model=network), settings
        worker.start_capture(Plan([tokens.tolist()], len(tokens), 0).to_json(), str(folder))
        network(input_ids=tokens, positions=torch.tensor(job.model.positions))


def main() -> None:
    """Takes the path of the dsconform program."""
    for is_fused in (False, True):
        with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as capture:
            _capture(Path(model), Path(capture), is_fused)
            subprocess.run([sys.argv[1], "validate", model, "--golden", capture], check=True)


if __name__ == "__main__":
    main()
