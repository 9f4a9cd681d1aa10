"""Which engine captures which model."""

from dataclasses import dataclass

import models
from cross_check import Check, agrees, shows_changed_epsilon, survives_overflow
from environments import TRANSFORMERS, VLLM_MODELS, VLLM_V4, Environment
from tiny_model import TinyModel


@dataclass(frozen=True)
class Golden:
    """One file of `golden/data`."""

    model: TinyModel
    dtype: str = "float32"
    check: Check = agrees
    """What must hold against transformers, if another engine captures this golden."""


@dataclass(frozen=True)
class Suite:
    """An environment's goldens, and the module whose `capture` function runs its engine."""

    driver: str
    goldens: tuple[Golden, ...]


SUITES: dict[Environment, Suite] = {
    TRANSFORMERS: Suite(
        "engines.transformers_models",
        (
            Golden(models.V2_LITE),
            Golden(models.V2),
            Golden(models.V2, "float16"),
            Golden(models.V3),
            Golden(models.V3, "bfloat16"),
            Golden(models.V3_HALF_SPLIT),
            Golden(models.V3_PUBLISHED),
            Golden(models.V3_384_EXPERTS),
            Golden(models.V4),
            Golden(models.V4, "bfloat16"),
        ),
    ),
    VLLM_MODELS: Suite(
        "engines.vllm_models",
        (
            Golden(models.V2_LITE),
            Golden(models.V2),
            Golden(models.V3),
            Golden(models.V3, "bfloat16"),
            Golden(models.V2_OVERFLOW, "float16", survives_overflow),
            Golden(models.V2_SMALL, "float16", shows_changed_epsilon),
        ),
    ),
    VLLM_V4: Suite("engines.vllm_hyper_connections", (Golden(models.V4, "bfloat16"),)),
}
