"""The indices of the largest scores within each row's length, counted from the row's start.

Parameters are filled by name: see `dsconform list indexer/topk`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(scores: Tensor, lengths: Tensor, row_starts: Tensor | None, ids: Tensor, width: int, top_k: int) -> None:
    starts = 0 if row_starts is None else row_starts[:, None]
    keys = torch.arange(width, device=scores.device) - starts
    is_outside = (keys < 0) | (keys >= lengths[:, None])
    best, columns = scores.masked_fill(is_outside, -torch.inf).topk(min(top_k, width))
    ids.fill_(-1)[:, : columns.shape[1]] = (columns - starts).masked_fill(best == -torch.inf, -1)
