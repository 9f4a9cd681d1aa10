"""Counts the false alarms of `dsconform validate` on sound transformers traces, over many seeds.

    ~/.cache/dsconform/envs/transformers-5.27.1/bin/python golden/capture/sweep.py target/release/dsconform FOLDER

Checkpoints and traces are kept in FOLDER and used again. The exit code is 1 if any trace fails.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")

import torch
from safetensors.torch import load_file, save_file

import models
from engines import Checkpoint, Job, transformers_models
from tiny_model import TinyModel

_ALL_TYPES = ("float32", "bfloat16", "float16")
_FORTY = tuple(range(40))
_MODELS = (
    (replace(models.V2_LITE, positions=_FORTY), _ALL_TYPES),
    (replace(models.V2, positions=_FORTY), _ALL_TYPES),
    (replace(models.V3, positions=_FORTY), _ALL_TYPES),
    (models.V32, _ALL_TYPES),
    (models.V4_COMPRESSED, _ALL_TYPES[:2]),  # transformers does not run V4 in float16
)
# No subset has the ids of a choice.
_SUBSETS = {
    "coarse": ("embed", "*.attn_in", "*.attn_out", "*.ffn_in", "*.ffn_out", "*.out", "final_norm", "logits"),
    "stream": ("*.out", "logits"),
    "logits": ("logits",),
}


def _traced(model: TinyModel, dtype: str, folder: Path) -> dict[str, torch.Tensor]:
    """The stages of a run, beside its checkpoint in `folder`."""
    path = folder / f"{dtype}.trace"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            trace = transformers_models.capture(Job(model, Checkpoint(model, folder), getattr(torch, dtype), {}))
        save_file(trace.stages, path)
    stages: dict[str, torch.Tensor] = load_file(path)
    return stages | {"input_ids": model.input_ids(), "positions": torch.tensor(model.positions)}


def _verdict(program: str, folder: Path, stages: dict[str, torch.Tensor], dtype: str, subset: str) -> str:
    patterns = (*_SUBSETS[subset], "input_ids", "positions")
    kept = {name: stage for name, stage in stages.items() if any(fnmatchcase(name, one) for one in patterns)}
    path = folder / f"{dtype}.{subset}.trace"
    save_file(kept, path, metadata={"format": "dsconform-trace-1", "engine": "transformers", "dtype": dtype})
    command = [program, "validate", str(folder), "--golden", str(path), "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    if "error" in report:
        sys.exit(report["error"])
    if report["verdict"] == "fail":
        print(f"{path} fails at {report['first_divergence']}", flush=True)
    return str(report["verdict"])


def main() -> None:
    """Prints the verdicts by model, type and subset of the stages."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--subsets", nargs="*", choices=_SUBSETS, default=list(_SUBSETS))
    arguments = parser.parse_args()
    failures = 0
    for base, dtypes in _MODELS:
        for dtype in dtypes:
            verdicts: dict[str, Counter[str]] = {subset: Counter() for subset in arguments.subsets}
            for seed in range(arguments.seeds):
                model = replace(base, recipe=replace(base.recipe, seed=1000 + seed))
                folder = arguments.folder / f"{model.name}-{seed}"
                stages = _traced(model, dtype, folder)
                for subset, counts in verdicts.items():
                    counts[_verdict(arguments.program, folder, stages, dtype, subset)] += 1
            failures += sum(counts["fail"] for counts in verdicts.values())
            print(base.name, dtype, {subset: dict(counts) for subset, counts in verdicts.items()}, flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
