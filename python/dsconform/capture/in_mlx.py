"""A capture of V4.1 in mlx-lm. Each sequence has a KV cache of its own, and they take turns."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import torch

from dsconform.capture.dump import Dump
from dsconform.capture.mlx_stages import watching
from dsconform.capture.plan import CaptureError, Plan

# At V4.1's sizes, `mid` and the heads would each take more space than a layer's other stages together.
_LEFT_OUT = (".mid", ".mid_pre", ".attn.heads")


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """Loads the model and traces it."""
    if ranks > 1:
        raise CaptureError("mlx-lm can be captured on one rank only")
    try:
        _trace(_load(model, options), plan, folder)
    except (RuntimeError, ValueError) as error:
        raise CaptureError(f"mlx-lm cannot run this model: {error}") from error


def _load(model: str, options: dict[str, Any]) -> Any:
    """mlx-lm computes in the type of its weights, so the option `dtype` casts them."""
    if unknown := sorted(options.keys() - {"dtype", "trust_remote_code"}):
        raise CaptureError(f"mlx-lm has no argument `{unknown[0]}`; it takes only `dtype`")
    path = Path(model) if Path(model).is_dir() else mlx_lm.utils._download(model)
    network, config = mlx_lm.utils.load_model(path, trust_remote_code=options.get("trust_remote_code", False))
    if not config["model_type"].startswith("deepseek_v41"):
        raise CaptureError(f"only V4.1 can be captured in mlx-lm, and this is a {config['model_type']}")
    if "dtype" in options:
        if options["dtype"] != "float32":
            raise CaptureError("mlx-lm computes in the checkpoint's dtype, or with `dtype=float32` in that")
        network.set_dtype(mx.float32)
    return network


def _trace(network: Any, plan: Plan, folder: Path) -> None:
    dtype = str(network.model.norm.weight.dtype).rpartition(".")[2]
    dump = Dump(folder, 0, 1, plan, {"engine": "mlx-lm", "engine_version": mlx_lm.__version__, "dtype": dtype})
    dump.write_map({})

    def add(stage: str, rows: torch.Tensor) -> None:
        if not stage.endswith(_LEFT_OUT):
            dump.add(stage, (rows[-1:] if stage == "logits" else rows)[None])

    caches = [network.make_cache() for _ in plan.sequences]
    with watching(network, add):
        for index, positions in plan.turns():
            network(mx.array([plan.sequences[index][positions.start : positions.stop]]), caches[index])
            dump.tokens(plan, index, positions)
            dump.end_step()
