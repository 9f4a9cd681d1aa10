"""One driver for each way of running an engine. A driver is a module with `capture(job: Job) -> Trace`."""

from dataclasses import dataclass
from pathlib import Path

import torch

from recording import Stages
from tiny_model import TinyModel


@dataclass(frozen=True)
class Job:
    """A model to run, its checkpoint's folder, and the number format to compute in."""

    model: TinyModel
    checkpoint: Path
    dtype: torch.dtype
    witness: Stages
    """transformers' trace of the same job; empty when the engine is transformers."""
