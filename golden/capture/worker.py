"""The part of a capture that runs inside an engine's environment. `run.py` starts it, in one of two ways.

`witness ENVIRONMENT PATTERN WITNESSES`: transformers traces the models of another engine's goldens into a folder.
`capture ENVIRONMENT PATTERN WITNESSES OUTPUT`: the engine captures its goldens, writing each once it is checked.

Only the goldens whose `MODEL.DTYPE` matches the shell pattern take part.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from catalogue import SUITES, TRANSFORMERS_DRIVER, Golden
from cross_check import Witness, require_finite
from engines import Checkpoint, Job
from environments import ENVIRONMENTS, Environment
from recording import Stages
from tiny_model import TinyModel
from traces import Trace, serialize, write_atomically


def traced(driver: str, model: TinyModel, dtype: str, witness: Stages) -> Trace:
    """What the engine of `driver` computes for `model`."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checkpoint = Checkpoint(model, Path(folder))
        trace: Trace = import_module(driver).capture(Job(model, checkpoint, getattr(torch, dtype), witness))
    trace.adaptations += checkpoint.adaptations
    return trace


def _witness_runs(golden: Golden) -> dict[str, tuple[TinyModel, str]]:
    """What transformers runs for each field of the golden's `Witness`."""
    runs = {"float32": (golden.model, "float32"), "same_format": (golden.model, golden.dtype)}
    if golden.bug and golden.bug.acts_like:
        runs["with_bug"] = (replace(golden.model, config=golden.model.config | golden.bug.acts_like), "float32")
    return runs


def _write_witnesses(golden: Golden, witnesses: Path) -> None:
    for field, (model, dtype) in _witness_runs(golden).items():
        stages = traced(TRANSFORMERS_DRIVER, model, dtype, {}).stages
        stages["log_probabilities"] = stages["logits"].log_softmax(-1)
        save_file(stages, witnesses / f"{golden.name}.{field}")


def _checked_trace(driver: str, golden: Golden, witnesses: Path) -> Trace:
    if golden.check is None:
        trace = traced(driver, golden.model, golden.dtype, {})
        require_finite(trace.stages)
        return trace
    traces = {field: load_file(witnesses / f"{golden.name}.{field}") for field in _witness_runs(golden)}
    witness = Witness(getattr(torch, golden.dtype), **traces)
    trace = traced(driver, golden.model, golden.dtype, witness.same_format)
    trace.observed = golden.check(trace.engine_stages(), witness)
    trace.known_divergence = golden.bug.divergence if golden.bug else None
    return trace


def _capture(environment: Environment, driver: str, pattern: str, witnesses: Path, output: Path) -> None:
    for golden in _selected(environment, pattern)[driver]:
        print(f"{environment.name}/{golden.name}", flush=True)
        trace = _checked_trace(driver, golden, witnesses)
        content = serialize(trace, golden.model, golden.dtype, environment)
        write_atomically(output / f"{golden.name}.safetensors", content)
        print(f"  {len(content)} bytes", *trace.observed, sep="\n  ", flush=True)


def _selected(environment: Environment, pattern: str) -> dict[str, list[Golden]]:
    """The matching goldens of each driver that has any."""
    return {
        driver: matching
        for driver, goldens in SUITES[environment].items()
        if (matching := [golden for golden in goldens if fnmatchcase(golden.name, pattern)])
    }


def main() -> None:
    """Does what the command line says."""
    match sys.argv[1:]:
        case ["witness", engine, pattern, witnesses]:
            for goldens in _selected(ENVIRONMENTS[engine], pattern).values():
                for golden in goldens:
                    if golden.check:
                        _write_witnesses(golden, Path(witnesses))
        case ["capture", engine, pattern, _, _]:
            # Drivers set up their engine as they are imported, so each needs a process of its own.
            drivers = _selected(ENVIRONMENTS[engine], pattern)
            if not drivers:
                print(f"{engine} has no golden that matches {pattern}")
            for driver in drivers:
                subprocess.run([sys.executable, *sys.argv, driver], check=True)
        case ["capture", engine, pattern, witnesses, output, driver]:
            _capture(ENVIRONMENTS[engine], driver, pattern, Path(witnesses), Path(output))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
