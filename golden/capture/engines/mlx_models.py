"""V4.1 in mlx-lm, unmodified: a chunked prefill, then cached decode steps."""

import mlx.core as mx
import torch
from mlx_lm.utils import load_model

from dsconform.capture.mlx_stages import watching
from engines import Checkpoint, Job
from recording import Recorder
from traces import Trace

_ROUNDED = (".window_entries", ".shared_entries", ".shared_keys", ".queries")


def capture(job: Job) -> Trace:
    """Loads the checkpoint and traces it."""
    widen(job.checkpoint, job.dtype)
    network, _ = load_model(job.checkpoint.write())
    recorder, cache, tokens = Recorder(), network.make_cache(), job.model.input_ids()
    with watching(network, recorder.add):
        for step, rows in enumerate(job.model.steps()):
            network(mx.array([tokens[rows].tolist()]), cache)
            recorder.add("step", torch.full_like(tokens[rows], step))
    # The heads are left out to save space, and bfloat16 holds the rounded values exactly.
    stages = {name: rows for name, rows in recorder.stages().items() if not name.endswith(".heads")}
    return Trace({name: rows.bfloat16() if name.endswith(_ROUNDED) else rows for name, rows in stages.items()})


def widen(checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    """Stores in float32 the weights that mlx needs so, to compute in `dtype` on a CPU."""
    if dtype == torch.float32:
        names = list(checkpoint.weights)
        checkpoint.adaptations.append("The weights are stored in float32, since mlx-lm computes in their type.")
    else:
        names = [name for name in checkpoint.weights if ".experts." in name or ".wo_a." in name]
        checkpoint.adaptations.append(
            "The routed experts and wo_a are stored in float32, the only type of mlx's gather_mm on a CPU. "
            "So mlx computes them and wo_b in float32."
        )
    checkpoint.weights |= {name: checkpoint.weights[name].float() for name in names}
