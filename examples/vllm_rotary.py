"""vLLM's YaRN rotary embedding for DeepSeek, from the factory that its models call."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope


def prepare(
    q: Tensor, rotary: int, layout: str, theta: float, factor: float, original_length: int, **call: Any
) -> dict[str, Any]:
    parameters = {name: call[name] for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
    parameters |= {"rope_theta": theta, "factor": factor, "original_max_position_embeddings": original_length}
    parameters["rope_type"] = "deepseek_yarn" if factor > 1 else "default"
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig(q.device.type))), torch.device(q.device):
        return {"rope": get_rope(rotary, 1 << 18, layout == "half_split", parameters, q.dtype)}


def run(
    rope: Any, q: Tensor, kv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, latent: int
) -> dict[str, Tensor]:
    q_out, key = rope.forward_native(positions, q, kv[:, None, latent:])
    cache.flatten(0, 1)[slots[slots >= 0], latent:] = key[slots >= 0, 0]
    return {"q_out": q_out}
