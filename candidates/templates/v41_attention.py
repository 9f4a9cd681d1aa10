"""V4.1's attention: one softmax over an FP8 window and compressed KV entries, with a sink for each head.

Parameters are filled by name: see `dsconform list v41/attention`. Return the outputs, or fill them in place.
"""

from typing import Any

import torch
from torch import Tensor


def e2m1(pairs: Tensor) -> Tensor:
    """The values of two codes in each byte, the low half first."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=pairs.device)
    return torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def read(cache: Tensor, slots: Tensor) -> Tensor:
    """The entries at `slots`. Each is its codes and then their scales."""
    data = cache.flatten(0, 1)[slots]
    if data.shape[1] == 288:
        return e2m1(data[:, :256]) * data[:, 256:].view(torch.float8_e4m3fn).float().repeat_interleave(16, -1)
    return data[:, :512].view(torch.float8_e4m3fn).float() * (data[:, 512:] - 127.0).exp2().repeat_interleave(32, -1)


def run(q: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, softmax_scale: float, **call: Any) -> None:
    def listed(part: str, token: int) -> Tensor:
        slots, lengths = call[f"{part}_indices"][token], call.get(f"{part}_lengths")
        slots = slots if lengths is None else slots[: lengths[token]]
        return read(call[f"{part}_cache"], slots[slots >= 0])

    for token in range(len(q)):
        entries = torch.cat([listed(part, token) for part in ("window", "compressed") if f"{part}_cache" in call])
        logits = softmax_scale * q[token].float() @ entries.T
        lse[token] = logits.logsumexp(-1)
        total = lse[token] if sinks is None else torch.logaddexp(lse[token], sinks)
        out[token] = (logits - total[:, None]).exp() @ entries
