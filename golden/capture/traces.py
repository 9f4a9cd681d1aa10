"""A captured trace, and its file."""

import json
import platform
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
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
    area: str | None = None
    """An area that the golden cannot vouch for without this part."""


@dataclass(frozen=True)
class Divergence:
    """An upstream bug that a golden keeps, and the first stage that shows it."""

    fault: str
    summary: str
    stage: str


@dataclass
class Trace:
    """What an engine computed for a model."""

    stages: Stages
    rotated_layout: str | None = None
    stand_ins: tuple[StandIn, ...] = ()
    conversions: tuple[str, ...] = ()
    observed: list[str] = field(default_factory=list)
    adaptations: list[str] = field(default_factory=list)
    known_divergence: Divergence | None = None
    cache_dtype: str | None = None
    """For an engine that keeps its KV cache in another type than it computes in, unless it is told otherwise."""

    def engine_stages(self) -> Stages:
        """The stages that the engine itself computed."""
        ours = tuple(f".{stage}" for stand_in in self.stand_ins for stage in stand_in.stages)
        return {name: value for name, value in self.stages.items() if not name.endswith(ours)}


def provenance(environment: Environment) -> dict[str, Any]:
    """The metadata that says where a file came from."""
    packages = ("numpy", "safetensors", "torch", "transformers", environment.engine, *environment.other_packages)
    versions = {package: version(package) for package in packages} | {"python": platform.python_version()}
    if versions[environment.engine].partition("+")[0] != environment.version:
        raise RuntimeError(f"{environment.name} is wanted, but {versions[environment.engine]} is installed")
    return {
        "engine": environment.wrapped_engine or environment.engine,
        "engine_version": environment.version,
        "versions": versions,
        "command": f"python golden/capture/run.py {environment.engine}",
    }


def serialize(trace: Trace, model: TinyModel, dtype: str, environment: Environment) -> bytes:
    """The content of the trace's file."""
    stages = {
        name: value
        for name, value in trace.stages.items()
        if not any(fnmatchcase(name, pattern) for pattern in model.left_out)
    }
    unproven = {stand_in.area for stand_in in trace.stand_ins}
    metadata = provenance(environment) | {
        "format": "dsconform-trace-1",
        "dtype": dtype,
        "description": model.description,
        "config": model.config_text(),
        "areas": [area for area in model.areas if area not in unproven],
        "stand_ins": [{"part": item.part, "by": item.by, "stages": item.stages} for item in trace.stand_ins],
        "weights": model.recipe.to_json(),
    }
    optional = {
        "rotated_layout": any(name.endswith("k_rope") for name in stages) and trace.rotated_layout,
        "cache_dtype": trace.cache_dtype,
        "tokenizer": model.tokenizer,
        "conversions": trace.conversions,
        "observed": trace.observed,
        "adaptations": trace.adaptations,
        "known_divergence": trace.known_divergence and asdict(trace.known_divergence),
    }
    inputs = {"input_ids": model.input_ids(), "positions": torch.tensor(model.positions)}
    return file_content(inputs | stages, metadata | {key: value for key, value in optional.items() if value})


def file_content(tensors: Stages, metadata: dict[str, Any]) -> bytes:
    """A safetensors file: the same bytes for the same values. Metadata that is not text is stored as JSON."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    return _with_sorted_header(save(tensors, texts))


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
