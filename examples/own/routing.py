"""`routing/topk` as an operation of your own: scores, grouped top-k and weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

V3 = {"scoring": "sigmoid", "method": "noaux_tc", "groups": 8, "kept_groups": 4, "top_k": 8, "normalize": True}
V2 = V3 | {"scoring": "softmax", "method": "group_limited_greedy", "kept_groups": 3, "top_k": 6, "normalize": False}
V4 = V3 | {"scoring": "sqrtsoftplus", "groups": 1, "kept_groups": 1, "top_k": 6}


def reference(
    logits: Tensor,
    bias: Tensor | None,
    scoring: str,
    method: str,
    groups: int,
    kept_groups: int,
    top_k: int,
    normalize: bool,
    scale: float,
) -> dict[str, Tensor]:
    z = logits.float()
    if scoring == "sqrtsoftplus":
        scores = torch.nn.functional.softplus(z).sqrt()
    else:
        scores = z.softmax(-1) if scoring == "softmax" else z.sigmoid()
    ranking = scores if bias is None else scores + bias
    if method != "greedy":
        grouped = ranking.unflatten(-1, (groups, -1))
        group_scores = grouped.topk(2 if method == "noaux_tc" else 1).values.sum(-1)
        rejected = torch.ones_like(group_scores, dtype=torch.bool)
        rejected.scatter_(-1, group_scores.topk(kept_groups).indices, False)
        ranking = grouped.masked_fill(rejected[..., None], -torch.inf).flatten(-2)
    ids = ranking.topk(top_k).indices
    weights = scores.gather(-1, ids)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    # The weights of a padding token, whose logits are NaN, are undefined.
    weights = torch.where(z.isnan().any(-1, keepdim=True), torch.empty_like(weights), scale * weights)
    return {"ids": ids.int(), "weights": weights}


def case(
    router: dict[str, Any], logits: Tensor, bias: float | None = 0.0, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Any]:
    biases = None if bias is None else bias + 0.1 * torch.randn(logits.shape[1])
    # The kernel also takes a hash-routing table.
    return router | {"logits": logits.to(dtype), "bias": biases, "scale": 2.5, "table": None, "token_ids": None}


def inputs(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain-v3", case(V3, torch.randn(37, 256))
    yield "plain-v3", case(V3, torch.randn(37, 256), dtype=torch.float32)
    yield "plain-v2", case(V2, torch.randn(37, 160), bias=None)
    yield "plain-v4", case(V4, torch.randn(37, 384))
    yield "negative-bias", case(V3, torch.randn(37, 256), bias=-1.5)
    yield "large-bias", case(V3, torch.randn(37, 256) - 15, bias=7.0)
    yield "ties", case(V3, torch.randn(37, 256).round(), bias=None)
    yield "wide-logits", case(V4, 50 * torch.randn(37, 384))
    yield "small-scores", case(V4, torch.randn(37, 384) - 30)
    yield "vanishing-scores", case(V3, torch.randn(37, 256) - torch.tensor([0, 120]).repeat(19)[:37, None])
    yield "padding", case(V3, torch.randn(37, 256).index_fill(0, torch.tensor([1, 36]), torch.nan))
