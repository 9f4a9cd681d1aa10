"""Attention over expanded keys and values, for sequences of any lengths.

Parameters are filled by name: see `dsconform list mla/prefill`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    softmax_scale: float,
) -> None:
    for sequence in range(len(q_starts) - 1):
        queries, keys = (slice(*starts[sequence : sequence + 2].tolist()) for starts in (q_starts, k_starts))
        logits = softmax_scale * torch.einsum("qhd,khd->hqk", q[queries].float(), k[keys].float())
        if causal:
            is_later = torch.ones_like(logits, dtype=torch.bool).triu(1 + logits.shape[2] - logits.shape[1])
            logits = logits.masked_fill(is_later, -torch.inf)
        # A query that sees no key gives 0 and -inf.
        out[queries] = torch.einsum("hqk,khd->qhd", logits.softmax(-1).nan_to_num(0.0), v[keys].float())
        lse[queries] = logits.logsumexp(-1).T
