"""Lets vLLM's CUDA wheel build a model on a CPU. Import this module before any of vLLM's layers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

from engines import Job

# Layers choose their code from the platform as they are imported, and a CUDA wheel never detects a CPU.
vllm.platforms._current_platform = CpuPlatform()


@contextmanager
def configured(job: Job, model_class: type) -> Iterator[Any]:
    """vLLM's configuration for the job's checkpoint, made current in a world of one process."""
    from vllm import ModelRegistry, config, distributed

    # A registered class spares the subprocess in which vLLM would inspect it, without the platform set above.
    ModelRegistry.register_model(job.model.config["architectures"][0], model_class)
    settings = config.VllmConfig(
        model_config=config.ModelConfig(
            model=str(job.checkpoint), dtype=job.dtype, skip_tokenizer_init=True, enforce_eager=True
        ),
        device_config=config.DeviceConfig(device="cpu"),
        load_config=config.LoadConfig(use_tqdm_on_load=False),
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
