"""Counts the false alarms of `dsconform validate` on sound bfloat16 captures of V4.1 in mlx-lm, over many seeds.

    PYTHONPATH=python ~/.cache/dsconform/envs/mlx-lm-0.32.2/bin/python golden/capture/mlx_sweep.py PROGRAM FOLDER

Checkpoints and captures are kept in FOLDER and used again. The exit code is 1 unless every capture passes.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import models
from dsconform.capture import in_mlx
from dsconform.capture.plan import Plan, indexer_keys, standard_sequences
from engines import Checkpoint
from engines.mlx_models import widen
from published_formats import quantize
from tiny_model import TinyModel

# Every quantised matrix is made of whole blocks.
_WIDTHS = dict.fromkeys(("q_lora_rank", "o_lora_rank", "moe_intermediate_size"), 32) | {"hidden_size": 64}
_STORAGES: dict[str, tuple[TinyModel, Callable[[Checkpoint], None]]] = {
    "unquantised": (models.V41, lambda checkpoint: widen(checkpoint, torch.bfloat16)),
    "quantised": (replace(models.V41, config=models.V41.config | _WIDTHS), quantize),
}


def _capture(model: TinyModel, storage: str, folder: Path) -> None:
    checkpoint, partial = Checkpoint(model, folder / "model"), folder / "partial"
    (folder / "model").mkdir(parents=True)
    partial.mkdir()
    _STORAGES[storage][1](checkpoint)
    plan = Plan(standard_sequences(model.config, None, 16, True), 32, 16, indexer_keys(model.config))
    in_mlx.capture(str(checkpoint.write()), plan, partial, 1, {})
    partial.rename(folder / "capture")


def _verdict(program: str, folder: Path) -> str:
    command = [program, "validate", str(folder / "model"), "--golden", str(folder / "capture"), "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    if "error" in report:
        sys.exit(report["error"])
    print(folder, report["verdict"], report.get("first_divergence") or "", flush=True)
    return str(report["verdict"])


def main() -> None:
    """Prints the verdicts for each way of storing the weights."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--storages", nargs="*", choices=_STORAGES, default=list(_STORAGES))
    arguments = parser.parse_args()
    verdicts: dict[str, Counter[str]] = {storage: Counter() for storage in arguments.storages}
    for storage, counts in verdicts.items():
        base = _STORAGES[storage][0]
        for seed in range(arguments.seeds):
            folder = arguments.folder / f"{storage}-{seed}"
            if not (folder / "capture").exists():
                shutil.rmtree(folder, ignore_errors=True)
                _capture(replace(base, recipe=replace(base.recipe, seed=1000 + seed)), storage, folder)
            counts[_verdict(arguments.program, folder)] += 1
        print(storage, dict(counts), flush=True)
    sys.exit(0 if all(counts.keys() == {"pass"} for counts in verdicts.values()) else 1)


if __name__ == "__main__":
    main()
