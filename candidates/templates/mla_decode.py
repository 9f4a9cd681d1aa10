"""MLA decode with absorbed weights, over a paged KV cache.

Parameters are filled by name: see `dsconform list mla/decode`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    lse: Tensor,
    queries: int,
    latent: int,
    page_size: int,
    softmax_scale: float,
    k_scale: float = 1.0,
) -> None:
    for sequence, length in enumerate(lengths.tolist()):
        key = torch.arange(length, device=q.device)
        entries = k_scale * cache[page_table[sequence, key // page_size], key % page_size].float()
        logits = softmax_scale * q[sequence].float() @ entries.T  # [queries, heads, keys]
        last_seen = length - queries + torch.arange(queries, device=q.device)
        logits = logits.masked_fill(key > last_seen[:, None, None], -torch.inf)
        # A query that sees no key gives 0 and -inf.
        out[sequence] = logits.softmax(-1).nan_to_num(0.0) @ entries[:, :latent]
        lse[sequence] = logits.logsumexp(-1)
