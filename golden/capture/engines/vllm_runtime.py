"""Lets vLLM build a model on a CPU without its engine. Import this module before any of vLLM's layers."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

from engines import Job
from engines.vllm_config import config_class_for

RELEASE: tuple[int, int] = vllm.__version_tuple__[:2]

# Layers choose their code from the platform as they are imported, and a CUDA wheel never detects a CPU.
vllm.platforms._current_platform = CpuPlatform()
if RELEASE == (0, 9):
    os.environ["VLLM_USE_V1"] = "0"  # The newer engine had no CPU backend yet.


@contextmanager
def configured(job: Job, model_class: type) -> Iterator[Any]:
    """vLLM's configuration for the job's checkpoint, made current in a world of one process."""
    from vllm import ModelRegistry, config, distributed

    # A registered class spares the subprocess in which vLLM would inspect it, without the platform set above.
    ModelRegistry.register_model(job.model.config["architectures"][0], model_class)
    with config_class_for(job.checkpoint):
        model = config.ModelConfig(
            model=str(job.checkpoint.write()), dtype=job.dtype, skip_tokenizer_init=True, enforce_eager=True
        )
    settings = config.VllmConfig(
        model_config=model,
        cache_config=config.CacheConfig(),
        device_config=config.DeviceConfig(device="cpu"),
        compilation_config=config.CompilationConfig(custom_ops=["none"]),
    )
    with tempfile.TemporaryDirectory() as folder, config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(
            world_size=1, rank=0, local_rank=0, distributed_init_method=f"file://{folder}/world", backend="gloo"
        )
        try:
            distributed.initialize_model_parallel()
            yield settings
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def load(settings: Any, model_class: type, weights: Mapping[str, torch.Tensor], prefix: str = "") -> Any:
    """Builds the class and has it load `weights`. A value left unloaded is an error."""
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    torch.set_default_dtype(settings.model_config.dtype)
    try:
        network = model_class(vllm_config=settings, prefix=prefix)
    finally:
        torch.set_default_dtype(torch.float32)
    floats = {name: value for name, value in network.named_parameters() if value.is_floating_point()}
    for value in floats.values():
        value.fill_(torch.nan)
    network.load_weights(weights.items())
    if missing := [name for name, value in floats.items() if value.isnan().any()]:
        raise RuntimeError(f"vLLM left parameters unloaded: {missing}")
    process_weights_after_loading(network, settings.model_config, torch.device("cpu"))
    return network.eval()


def load_predictor(settings: Any, model_class: type, weights: Mapping[str, torch.Tensor]) -> Any:
    """As `load`, for prediction modules, which look for the model's config among the settings of speculation."""
    with patch.object(settings, "speculative_config", SimpleNamespace(draft_model_config=settings.model_config)):
        return load(settings, model_class, weights)
