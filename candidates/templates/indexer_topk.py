"""The indices of the largest scores within each row's length.

Parameters are filled by name: see `dsconform list indexer/topk`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(scores: Tensor, lengths: Tensor, ids: Tensor, width: int, top_k: int) -> None:
    is_beyond = torch.arange(width, device=scores.device) >= lengths[:, None]
    best, indices = scores.masked_fill(is_beyond, -torch.inf).topk(min(top_k, width))
    ids.fill_(-1)[:, : indices.shape[1]] = indices.masked_fill(best == -torch.inf, -1)
