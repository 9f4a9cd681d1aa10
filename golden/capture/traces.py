"""A captured trace, and its file."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from environments import Environment
from recording import Stages
from tiny_model import TinyModel


@dataclass(frozen=True)
class StandIn:
    """A part of the engine that cannot run on a CPU, and the stages that its replacement computed."""

    part: str
    by: str
    stages: tuple[str, ...]


@dataclass
class Trace:
    """What an engine computed for a model."""

    stages: Stages
    rotated_layout: str | None = None
    stand_ins: tuple[StandIn, ...] = ()
    conversions: tuple[str, ...] = ()
    observed: list[str] = field(default_factory=list)

    def engine_stages(self) -> Stages:
        """The stages that the engine itself computed."""
        ours = tuple(f".{stage}" for stand_in in self.stand_ins for stage in stand_in.stages)
        return {name: value for name, value in self.stages.items() if not name.endswith(ours)}


def file_name(model: TinyModel, dtype: str) -> str:
    """The name of a trace within its engine's folder."""
    return f"{model.name}.{dtype}.safetensors"


def serialize(trace: Trace, model: TinyModel, dtype: str, environment: Environment) -> bytes:
    """The content of the trace's file: the same bytes for the same values."""
    versions = {package: version(package) for package in ("numpy", "safetensors", "torch", "transformers")}
    versions |= {"python": platform.python_version(), environment.engine: version(environment.engine)}
    if versions[environment.engine] != environment.version:
        raise RuntimeError(f"{environment.name} is wanted, but {versions[environment.engine]} is installed")
    metadata: dict[str, Any] = {
        "format": "dsconform-trace-1",
        "engine": environment.engine,
        "engine_version": environment.version,
        "dtype": dtype,
        "versions": versions,
        "command": f"python golden/capture/run.py {environment.engine}",
        "description": model.description,
        "config": model.config_text(),
        "areas": model.areas,
        "stand_ins": [asdict(stand_in) for stand_in in trace.stand_ins],
        "weights": model.recipe.to_json(),
    }
    optional = {"rotated_layout": trace.rotated_layout, "conversions": trace.conversions, "observed": trace.observed}
    metadata |= {key: value for key, value in optional.items() if value}
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    inputs = {"input_ids": model.input_ids(), "positions": torch.tensor(model.positions)}
    return _with_sorted_header(save(inputs | trace.stages, texts))


def _with_sorted_header(content: bytes) -> bytes:
    """The safetensors library writes metadata in a hash table's order, which changes from run to run."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves `path` either as it was or whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
