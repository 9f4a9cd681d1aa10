"""One driver for each way of running an engine. A driver is a module with `capture(job: Job) -> Trace`."""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from recording import Stages
from tiny_model import TinyModel


class Checkpoint:
    """A model in its published form, which a driver may respell for its engine before writing it."""

    def __init__(self, model: TinyModel, folder: Path) -> None:
        self.config = deepcopy(model.config)
        self.weights = model.weights()
        self.adaptations: list[str] = []
        """A sentence for each change."""
        self._tokenizer = model.tokenizer
        self._folder = folder

    def write(self) -> Path:
        """Writes `config.json`, `model.safetensors` and any tokenizer, and returns their folder."""
        if self._tokenizer:
            (self._folder / "tokenizer.json").write_text(self._tokenizer, encoding="utf-8")
            (self._folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        (self._folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, self._folder / "model.safetensors", metadata={"format": "pt"})
        return self._folder


@dataclass(frozen=True)
class Job:
    """A model to run, its checkpoint, and the number format to compute in."""

    model: TinyModel
    checkpoint: Checkpoint
    dtype: torch.dtype
    witness: Stages
    """transformers' trace of the same job, if the golden has a witness."""
