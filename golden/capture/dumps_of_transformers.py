"""The dumps of `dumps.py` that transformers writes, sound and with planted faults."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.model_debugging_utils import model_addition_debugger_context

from dsconform.capture.in_transformers import load, trace
from dump_job import PLAN, job
from engines import Checkpoint
from models import V3_SERVED


def _plant(name: str, layer: Any) -> None:
    def scale_when(module: Any, factor: float, condition: Any) -> None:
        module.register_forward_hook(lambda _module, _args, out: out * factor if condition(out) else out)

    is_rank_1 = os.environ.get("RANK") == "1"
    if name.endswith("decode-fault"):
        # The cached latents are expanded for every step, but only a decode step has one query.
        scale_when(layer.self_attn.q_b_proj, 1.1, lambda queries: queries.shape[1] == 1)
    if name.endswith("heads-fault"):
        scale_when(layer.self_attn.kv_b_proj, 1.05, lambda _: is_rank_1)
    if name.endswith("norm-fault"):
        scale_when(layer.post_attention_layernorm, 1.05, lambda _: is_rank_1)


def _debugger(network: Any, folder: Path) -> None:
    """A batch that is padded on the left."""
    ids = torch.tensor([[0, 0, *PLAN.sequences[0][:4]], PLAN.sequences[1][:6]])
    with model_addition_debugger_context(network, str(folder), use_repr=False):
        network(input_ids=ids, attention_mask=(torch.arange(6) >= torch.tensor([[2], [0]])).long())
    for path in folder.iterdir():
        if path.suffix == ".json":
            path.write_text("")  # Only its name is read.
        elif any(part in path.name for part in ("_proj_inputs", "experts", "act_fn", "rotary", "embeddings")):
            path.unlink()


def _files(folder: Path) -> None:
    """0 to 23 as [2, 3, 4], in each way that a file may hold them."""
    values = torch.arange(24.0).view(2, 3, 4)
    views = {
        "permuted": values.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        "offset": torch.cat([values, values], 2)[..., 4:],
        "parameter": torch.nn.Parameter(values),
        "nested": [values.bfloat16(), {"deeper": (values.half(), values.to(torch.uint16))}],
    }
    for protocol in (2, 5):
        torch.save(views, folder / f"protocol-{protocol}.pt", pickle_protocol=protocol)
    np.save(folder / "rows.npy", values.numpy().astype(np.float16))
    np.save(folder / "columns.npy", np.asfortranarray(values.numpy().astype(np.int64)))


def main() -> None:
    """Writes the dump that the command line names."""
    name, model, folder = job()
    ranks = 2 if name.startswith("two-ranks") else 1
    if name == "model":
        Checkpoint(V3_SERVED, folder).write()
    elif name == "files":
        _files(folder)
    elif ranks > 1 and "RANK" not in os.environ:
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback]
        subprocess.run([*launcher, *sys.argv], check=True)
    elif name.endswith("debugger"):
        _debugger(load(model, ranks, {}), folder)
    else:
        network = load(model, ranks, {})
        _plant(name, network.model.layers[1])
        trace(network, PLAN, folder)


if __name__ == "__main__":
    main()
