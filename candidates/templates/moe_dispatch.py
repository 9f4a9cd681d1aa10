"""Sorts the top-k selections by expert, and permutes the tokens' rows. `places` has the permutation indices.

Parameters are filled by name: see `dsconform list moe/dispatch`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    x: Tensor,
    x_scales: Tensor | None,
    ids: Tensor,
    offsets: Tensor,
    places: Tensor,
    out: Tensor,
    out_scales: Tensor | None,
    top_k: int,
    first_expert: int = 0,
) -> None:
    experts, own = len(offsets) - 1, ids.flatten() - first_expert
    own, order = torch.where((own >= 0) & (own < experts), own, experts).sort(stable=True)
    offsets.copy_(torch.searchsorted(own, torch.arange(experts + 1, device=x.device)))
    order = order[own < experts]
    places.fill_(-1).view(-1)[order] = torch.arange(len(order), dtype=places.dtype, device=x.device)
    out[: len(order)] = x[order // top_k]
    if x_scales is not None and out_scales is not None:
        out_scales[: len(order)] = x_scales[order // top_k]
