"""V4's attention: one softmax over a window and compressed KV entries, with a sink for each head.

Parameters are filled by name: see `dsconform list v4/attention`. Return the outputs, or fill them in place.
"""

from typing import Any

import torch
from torch import Tensor


def read(cache: Tensor, slots: Tensor, page_size: int) -> Tensor:
    """The entries at `slots`. A packed page has 448 codes and 64 bf16 for each entry, and then their scales."""
    page, offset = slots // page_size, slots % page_size
    if cache.dtype != torch.uint8:
        return cache[page, offset].float()
    data = cache[:, : 576 * page_size].unflatten(1, (page_size, 576))[page, offset]
    exponents = cache[:, 576 * page_size : 584 * page_size].unflatten(1, (page_size, 8))[page, offset, :7]
    plain = data[:, :448].view(torch.float8_e4m3fn).float() * (exponents - 127.0).exp2().repeat_interleave(64, -1)
    return torch.cat([plain, data[:, 448:].view(torch.bfloat16)], -1)


def run(q: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, softmax_scale: float, **call: Any) -> None:
    def listed(part: str, token: int) -> Tensor:
        slots, lengths = call[f"{part}_indices"][token], call.get(f"{part}_lengths")
        slots = slots if lengths is None else slots[: lengths[token]]
        return read(call[f"{part}_cache"], slots[slots >= 0], call[f"{part}_page_size"])

    for token in range(len(q)):
        entries = torch.cat([listed(part, token) for part in ("window", "compressed") if f"{part}_cache" in call])
        logits = softmax_scale * q[token].float() @ entries.T
        lse[token] = logits.logsumexp(-1)
        total = lse[token] if sinks is None else torch.logaddexp(lse[token], sinks)
        out[token] = (logits - total[:, None]).exp() @ entries
