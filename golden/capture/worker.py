"""The part of a capture that runs inside an engine's environment. `run.py` starts it, in one of two ways.

`witness ENVIRONMENT WITNESSES`: transformers traces the models of another engine's goldens into a folder.
`capture ENVIRONMENT WITNESSES OUTPUT`: the engine captures its goldens, and writes them if all pass their checks.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from catalogue import SUITES, Golden
from cross_check import Witness
from engines import Job
from environments import ENVIRONMENTS, TRANSFORMERS, Environment
from recording import Stages
from tiny_model import TinyModel
from traces import Trace, file_name, serialize, write_atomically


def _trace(environment: Environment, model: TinyModel, dtype: str, witness: Stages) -> Trace:
    driver = import_module(SUITES[environment].driver)
    with tempfile.TemporaryDirectory() as checkpoint, torch.no_grad():
        model.write_checkpoint(Path(checkpoint))
        trace: Trace = driver.capture(Job(model, Path(checkpoint), getattr(torch, dtype), witness))
    return trace


def _write_witnesses(environment: Environment, witnesses: Path) -> None:
    for golden in SUITES[environment].goldens:
        for dtype in {"float32", golden.dtype}:
            stages = _trace(TRANSFORMERS, golden.model, dtype, {}).stages
            save_file(stages, witnesses / file_name(golden.model, dtype))


def _checked_trace(environment: Environment, golden: Golden, witnesses: Path) -> Trace:
    if environment == TRANSFORMERS:
        return _trace(environment, golden.model, golden.dtype, {})
    witness = Witness(*(load_file(witnesses / file_name(golden.model, dtype)) for dtype in ("float32", golden.dtype)))
    trace = _trace(environment, golden.model, golden.dtype, witness.same_format)
    trace.observed = golden.check(trace.engine_stages(), witness)
    return trace


def _capture(environment: Environment, witnesses: Path, output: Path) -> None:
    files = {}
    for golden in SUITES[environment].goldens:
        name = file_name(golden.model, golden.dtype)
        print(f"{environment.name}/{name}")
        trace = _checked_trace(environment, golden, witnesses)
        files[name] = serialize(trace, golden.model, golden.dtype, environment)
        print(f"  {len(trace.stages)} stages, {len(files[name])} bytes", *trace.observed, sep="\n  ")
    for name, content in files.items():
        write_atomically(output / name, content)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["witness", engine, witnesses]:
            _write_witnesses(ENVIRONMENTS[engine], Path(witnesses))
        case ["capture", engine, witnesses, output]:
            _capture(ENVIRONMENTS[engine], Path(witnesses), Path(output))
        case _:
            sys.exit(__doc__)
