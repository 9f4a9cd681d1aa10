"""Scores the experts, selects `top_k` of them, and computes their weights.

Parameters are filled by name: see `dsconform list routing/topk`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(
    logits: Tensor,
    bias: Tensor | None,
    table: Tensor | None,
    token_ids: Tensor | None,
    scoring: str,
    method: str,
    groups: int,
    kept_groups: int,
    top_k: int,
    normalize: bool,
    scale: float,
) -> dict[str, Tensor]:
    if scoring == "softmax":
        scores = logits.float().softmax(-1)
    elif scoring == "sigmoid":
        scores = logits.float().sigmoid()
    else:
        scores = torch.nn.functional.softplus(logits.float()).sqrt()
    ranking = scores if bias is None else scores + bias
    if method != "greedy":
        grouped = ranking.unflatten(-1, (groups, -1))
        group_scores = grouped.topk(2 if method == "noaux_tc" else 1).values.sum(-1)
        is_kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(
            -1, group_scores.topk(kept_groups).indices, True
        )
        ranking = grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(-2)
    ids = ranking.topk(top_k).indices if table is None else table[token_ids].long()
    weights = scores.gather(-1, ids)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return {"ids": ids, "weights": scale * weights}
