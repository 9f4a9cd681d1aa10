"""Merges split-KV attention outputs by their log-sum-exps.

Parameters are filled by name: see `dsconform list mla/merge`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(parts: Tensor, part_lse: Tensor) -> dict[str, Tensor]:
    weighted = part_lse.softmax(0)[..., None] * parts.float()
    is_empty = part_lse[..., None] == -torch.inf  # Such a part may hold anything.
    return {"out": weighted.masked_fill(is_empty, 0).sum(0), "lse": part_lse.logsumexp(0)}
