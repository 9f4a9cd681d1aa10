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
from dataclasses import replace
from pathlib import Path

import torch

import models
from dsconform.capture import in_mlx
from dsconform.capture.plan import Plan, indexer_keys, standard_sequences
from engines import Checkpoint
from engines.mlx_models import widen
from tiny_model import TinyModel


def _capture(model: TinyModel, folder: Path) -> None:
    checkpoint, partial = Checkpoint(model, folder / "model"), folder / "partial"
    (folder / "model").mkdir(parents=True)
    partial.mkdir()
    widen(checkpoint, torch.bfloat16)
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
    """Prints the verdict of each seed, and their counts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    verdicts: Counter[str] = Counter()
    for seed in range(arguments.seeds):
        folder = arguments.folder / f"v41-{seed}"
        if not (folder / "capture").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _capture(replace(models.V41, recipe=replace(models.V41.recipe, seed=1000 + seed)), folder)
        verdicts[_verdict(arguments.program, folder)] += 1
    print(dict(verdicts))
    sys.exit(0 if verdicts.keys() == {"pass"} else 1)


if __name__ == "__main__":
    main()
