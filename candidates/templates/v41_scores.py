"""The indexer's score of each cached key, with queries and keys in MXFP4.

Parameters are filled by name: see `dsconform list v41/scores`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def e2m1(pairs: Tensor) -> Tensor:
    """The values of two codes in each byte, the low half first."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=pairs.device)
    return torch.cat([sizes, -sizes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def dequantize(pairs: Tensor, exponents: Tensor) -> Tensor:
    return e2m1(pairs) * (exponents.view(torch.uint8) - 127.0).exp2().repeat_interleave(32, -1)


def run(
    q: Tensor,
    weights: Tensor,
    q_scales: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    keys: int,
    scale: float = 1.0,
) -> Tensor:
    pages = cache[page_table]  # 64 keys of 64 bytes, and then 4 scales for each. A page of -1 is masked below.
    k = dequantize(pages[..., : 64 * 64].reshape(len(q), keys, 64), pages[..., 64 * 64 :].reshape(len(q), keys, 4))
    products = torch.einsum("bqhd,bkd->bqhk", dequantize(q, q_scales), k).relu()
    scores = scale * torch.einsum("bqh,bqhk->bqk", weights.float(), products)
    return scores.masked_fill(torch.arange(keys, device=q.device) >= lengths[..., None], -torch.inf)
