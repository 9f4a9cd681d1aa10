"""The part of a capture that runs inside an engine's environment. `run.py` starts it.

worker.py witness ENVIRONMENT WITNESSES          transformers traces the models of another engine's goldens
worker.py capture ENVIRONMENT WITNESSES OUTPUT   the engine captures its goldens
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from catalogue import SUITES
from engines import Job
from environments import ENVIRONMENTS, Environment
from recording import Stages
from tiny_model import TinyModel
from traces import Trace, file_name, serialize, write_atomically


def _trace(environment: Environment, model: TinyModel, dtype: str, witness: Stages) -> Trace:
    driver = import_module(SUITES[environment].driver)
    with tempfile.TemporaryDirectory() as checkpoint, torch.no_grad():
        model.write_checkpoint(Path(checkpoint))
        trace: Trace = driver.capture(Job(model, Path(checkpoint), getattr(torch, dtype), witness))
    return trace


def _capture(environment: Environment, witnesses: Path, output: Path) -> None:
    files = {}
    for golden in SUITES[environment].goldens:
        model, dtype = golden.model, golden.dtype
        name = file_name(model, dtype)
        trace = _trace(environment, model, dtype, {})
        files[name] = serialize(trace, model, dtype, environment)
        print(f"{environment.name}/{name}: {len(trace.stages)} stages, {len(files[name])} bytes")
    for name, content in files.items():
        write_atomically(output / name, content)


if __name__ == "__main__":
    _capture(ENVIRONMENTS[sys.argv[2]], Path(sys.argv[3]), Path(sys.argv[4]))
