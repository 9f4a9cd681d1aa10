"""Sparse MLA over the listed slots of the KV cache.

Parameters are filled by name: see `dsconform list mla/sparse`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def unpack(entries: Tensor) -> Tensor:
    """[keys, 656] bytes: 512 codes, 4 scales, and the RoPE key in bf16."""
    codes, scales, rotated = (part.contiguous() for part in entries.split([512, 16, 128], -1))
    latent = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([latent, rotated.view(torch.bfloat16)], -1)


def run(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    latent: int,
    softmax_scale: float,
    k_scale: float,
) -> None:
    scale = k_scale if cache.dtype == torch.float8_e4m3fn else 1.0
    for token, listed in enumerate(indices):
        slots = listed if lengths is None else listed[: lengths[token]]
        stored = cache[slots[slots >= 0]]
        entries = unpack(stored) if cache.dtype == torch.uint8 else scale * stored.float()
        logits = softmax_scale * q[token].float() @ entries.T
        lse[token] = logits.logsumexp(-1)
        total = lse[token] if sinks is None else torch.logaddexp(lse[token], sinks)
        out[token] = (logits - total[:, None]).exp() @ entries[:, :latent]
