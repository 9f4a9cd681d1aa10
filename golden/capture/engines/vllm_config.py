"""Lets vLLM read the configs for which transformers has no fitting class."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import transformers

from engines import Checkpoint


def config_class_for(checkpoint: Checkpoint) -> AbstractContextManager[Any]:
    """Where needed, registers a class that just holds the keys, like the one that is published with each model."""
    kind = checkpoint.config["model_type"]
    is_known = kind in transformers.CONFIG_MAPPING or kind == "deepseek_v32"  # vLLM reads V3.2 as V3.
    if is_known and checkpoint.config["n_shared_experts"] is not None:
        return nullcontext()
    checkpoint.adaptations.append("A plain class holds the config, as with trust_remote_code.")
    early_keys = {key: checkpoint.config[key] for key in ("model_type", "max_position_embeddings")}
    plain = type("PublishedConfig", (transformers.PretrainedConfig,), early_keys)
    registered: AbstractContextManager[Any] = patch.dict(transformers.CONFIG_MAPPING._extra_content, {kind: plain})
    return registered
