"""V4's compressor: each token that closes a block pools it into one compressed KV entry.

Parameters are filled by name: see `dsconform list v4/compress`. Return the outputs, or fill them in place.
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
    values: Tensor,
    gates: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    sequences: Tensor,
    positions: Tensor,
    state: Tensor,
    entries: Tensor,
    state_out: Tensor,
    ratio: int,
    ring: int,
    width: int,
    epsilon: float,
    **settings: Any,
) -> None:
    rings = state.clone()
    for token, (sequence, position) in enumerate(zip(sequences.tolist(), positions.tolist(), strict=True)):
        own = torch.stack([values[token], gates[token]])
        rings[sequence, position % ring] = state_out[sequence, position % ring] = own
        if (position + 1) % ratio:
            continue
        members = torch.arange(max(position + 1 - ring, 0), position + 1, device=values.device)
        u, z = rings[sequence, members % ring].unbind(1)
        # Where blocks overlap, the one before gives its first halves.
        is_earlier = (members <= position - ratio)[:, None]
        u, z = (torch.where(is_earlier, both[:, :width], both[:, -width:]) for both in (u, z + ape[members % ratio]))
        entry = torch.nn.functional.rms_norm((z.softmax(0) * u).sum(0), [width], norm_weight.float(), epsilon)
        entry[-64:] = rotate(entry[None, -64:], positions[token] + 1 - ratio, settings)
        entries[token] = entry
