"""Which engine captures which model."""

from dataclasses import dataclass

import bugs
import models
from cross_check import Bug, Check, agrees, shows_changed_epsilon, survives_overflow
from environments import LLAMA_CPP, MISTRAL_RS, MLX, TRANSFORMERS, VLLM_0_9, VLLM_0_15, VLLM_0_35, Environment
from tiny_model import TinyModel

TRANSFORMERS_DRIVER = "engines.transformers_models"


@dataclass(frozen=True)
class Golden:
    """One file of `golden/data`."""

    model: TinyModel
    dtype: str = "float32"
    check: Check | None = agrees
    """What must hold against transformers; `None` if it is the engine, or has no such model."""

    @property
    def name(self) -> str:
        """The file's name without its extension."""
        return f"{self.model.name}.{self.dtype}"

    @property
    def bug(self) -> Bug | None:
        """The upstream bug that the golden shows."""
        return self.check if isinstance(self.check, Bug) else None


def _unwitnessed(*tiny_models: TinyModel, dtypes: tuple[str, ...] = ("float32",)) -> list[Golden]:
    return [Golden(model, dtype, None) for model in tiny_models for dtype in dtypes]


_EVERY_VLLM = [
    Golden(models.V2),
    Golden(models.V3),
    Golden(models.V2_OVERFLOW, "float16", survives_overflow),
    Golden(models.V2_SMALL, "float16", shows_changed_epsilon),
    *_unwitnessed(models.V1, models.V3_MTP),
]
_LATER_VLLM = [*_EVERY_VLLM, Golden(models.V32), *_unwitnessed(models.V3_LLAMA_SCALING)]

# For each environment, the goldens of each driver.
SUITES: dict[Environment, dict[str, list[Golden]]] = {
    TRANSFORMERS: {
        TRANSFORMERS_DRIVER: [
            *_unwitnessed(models.V2_LITE, models.V2, models.V3, models.V32, dtypes=("float32", "bfloat16", "float16")),
            *_unwitnessed(models.V3_HALF_SPLIT, models.V3_PUBLISHED, models.V3_384_EXPERTS, models.V3_TIED),
            *_unwitnessed(models.MISTRAL, models.GLM, models.GLM_LITE, models.SARVAM, models.YOUTU),
            *_unwitnessed(models.V3_DRAFTS),
            *_unwitnessed(models.V4, dtypes=("float32", "bfloat16", "float16")),
            *_unwitnessed(models.V4_COMPRESSED, dtypes=("float32", "bfloat16")),  # Its compressor fails in float16.
        ]
    },
    VLLM_0_9: {
        "engines.vllm_models": [*_EVERY_VLLM, *_unwitnessed(models.V1_ALTERNATING)],
        "engines.vllm_engine": [
            Golden(models.V3_SERVED),
            *_unwitnessed(models.V1_SERVED),
            Golden(models.V3_ABSORBED),
            Golden(models.V3_YARN_PREFILL, check=bugs.SOFTMAX_SCALE),
            Golden(models.V3_PLAIN_PREFILL, check=bugs.ROTARY_STRIDE),
        ],
    },
    VLLM_0_15: {
        "engines.vllm_models": [
            *_LATER_VLLM,
            Golden(models.V2_LITE),
            Golden(models.V3, "bfloat16"),
            Golden(models.V2_UNSHARED, "float16"),
            *_unwitnessed(models.V1_ALTERNATING),
        ]
    },
    VLLM_0_35: {
        "engines.vllm_models": [
            *_LATER_VLLM,
            Golden(models.V2_UNSHARED, "float16", bugs.FLOAT16_ROUTED_SCALE),
            *_unwitnessed(models.GLM),
        ],
        "engines.vllm_hyper_connections": [Golden(models.V4, "bfloat16")],
        "engines.vllm_v4": [Golden(models.V4_PUBLISHED_HEADS), Golden(models.V4_MTP)],
    },
    MLX: {"engines.mlx_models": _unwitnessed(models.V41, dtypes=("float32", "bfloat16"))},
    LLAMA_CPP: {
        "engines.llama_cpp_graph": [
            *map(Golden, (models.V2_LITE_GGUF, models.V3_GGUF, models.V32_GGUF, models.V4_GGUF)),
            Golden(models.V2_GGUF, check=bugs.BEST_TWO_IN_V2),
            *_unwitnessed(models.V1_GGUF, models.V41_ENGRAM),
        ]
    },
    MISTRAL_RS: {
        "engines.mistral_rs": [
            Golden(models.V2_LITE_SERVED),
            Golden(models.V2_SERVED, check=bugs.ROUTED_WEIGHTS_ZERO),
            Golden(models.V3_SERVED),
            Golden(models.V2_TIED),
            *_unwitnessed(models.V2_NORMALIZED),
        ]
    },
}
