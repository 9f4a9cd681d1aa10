"""Applies RoPE to the queries and the shared key, normalises the latent, and appends to the KV cache.

Parameters are filled by name: see `dsconform list rope/append`. Return the outputs, or fill them in place.
"""

import math
from typing import Any

import torch
from torch import Tensor


def rotate(x: Tensor, positions: Tensor, settings: dict[str, Any]) -> Tensor:
    """Applies RoPE to x [tokens, ..., rotary], with YaRN's frequencies."""
    rotary, theta, factor = x.shape[-1], settings["theta"], settings["factor"]
    pair = torch.arange(rotary // 2, dtype=torch.float64, device=x.device)
    fast, slow = (
        rotary * math.log(settings["original_length"] / (2 * math.pi * settings[beta])) / (2 * math.log(theta))
        for beta in ("beta_fast", "beta_slow")
    )
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), rotary - 1)
    slowed = ((pair - low) / (high - low or 0.001)).clamp(0, 1)
    frequencies = theta ** (-2 * pair / rotary) * (1 - slowed + slowed / factor)
    gain, all_dim = (1 + 0.1 * settings[name] * math.log(max(factor, 1)) for name in ("mscale", "mscale_all_dim"))
    angles = positions.view(-1, *[1] * (x.dim() - 1)) * frequencies.float()
    cos, sin = angles.cos() * (gain / all_dim), angles.sin() * (gain / all_dim)
    is_interleaved = settings["layout"] == "interleaved"
    a, b = (x[..., 0::2], x[..., 1::2]) if is_interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if is_interleaved else -2).flatten(-2)


def run(
    q: Tensor,
    kv: Tensor,
    norm_weight: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    latent: int,
    epsilon: float,
    **settings: Any,
) -> dict[str, Tensor]:
    normed = torch.nn.functional.rms_norm(kv[:, :latent].float(), [latent], norm_weight.float(), epsilon)
    entries = torch.cat([normed, rotate(kv[:, latent:].float(), positions, settings)], -1)
    cache.flatten(0, 1)[slots[slots >= 0]] = entries[slots >= 0].to(cache.dtype)
    return {"q_out": rotate(q.float(), positions, settings)}
