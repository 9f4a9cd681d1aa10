"""The second level of V4.1's selection: the indices of the largest scores within each row's listed blocks.

Parameters are filled by name: see `dsconform list v41/topk`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    scores: Tensor, lengths: Tensor, row_starts: Tensor | None, blocks: Tensor, ids: Tensor, block_size: int, top_k: int
) -> None:
    keys = (block_size * blocks[..., None] + torch.arange(block_size, device=scores.device)).flatten(1)
    is_outside = (keys < 0) | (keys >= lengths[:, None])
    columns = (keys if row_starts is None else keys + row_starts[:, None]).masked_fill(is_outside, 0)
    best, places = scores.gather(1, columns).masked_fill(is_outside, -torch.inf).topk(min(top_k, keys.shape[1]))
    ids.fill_(-1)[:, : places.shape[1]] = keys.gather(1, places).masked_fill(best == -torch.inf, -1)
