"""The indexer's score of each cached key.

Parameters are filled by name: see `dsconform list indexer/scores`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    q: Tensor,
    weights: Tensor,
    q_scales: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    keys: int,
    scale: float = 1.0,
) -> Tensor:
    pages = cache[page_table]  # 64 keys of 128 codes, and then a scale for each. A page of -1 is masked below.
    codes = pages[..., : 64 * 128].view(torch.float8_e4m3fn).float().reshape(len(q), keys, 128)
    key_scales = pages[..., 64 * 128 :].view(torch.float32).reshape(len(q), 1, keys)
    weights = weights.float() * (1 if q_scales is None else q_scales)
    products = torch.einsum("bqhd,bkd->bqhk", q.float(), codes).relu()
    scores = scale * key_scales * torch.einsum("bqh,bqhk->bqk", weights, products)
    return scores.masked_fill(torch.arange(keys, device=q.device) >= lengths[..., None], -torch.inf)
