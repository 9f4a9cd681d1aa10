"""DeepSeek-V3's router: sigmoid scores, a bias for the ranking, and the best groups. One program takes a token.

`run` is the usual wrapper. Its parameters are filled by name, and `dsconform list routing/topk` shows them all.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def take_best(values: tl.tensor, index: tl.tensor, is_open: tl.tensor) -> tl.tensor:
    """Marks the first of the largest open values."""
    best = tl.max(tl.where(is_open, values, -float("inf")))
    return index == tl.min(tl.where(is_open & (values == best), index, 1 << 30))


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: int,
    groups: int,
    size: int,
    kept_groups: int,
    top_k: int,
    scale: float,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token, group, member = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS), tl.arange(0, SIZE)
    expert, exists = group[:, None] * size + member, (group[:, None] < groups) & (member < size)
    logit = tl.load(logits + token * stride + expert, exists, 0.0).to(tl.float32)
    scores = tl.sigmoid(tl.where(logit == logit, logit, 0.0))  # A padding row has NaN, and still needs distinct ids.
    ranking = tl.where(exists, scores + tl.load(bias + expert, exists, 0.0), -float("inf"))

    best, best_member = tl.max(ranking, 1, return_indices=True)
    group_scores = best + tl.max(tl.where(member == best_member[:, None], -float("inf"), ranking), 1)
    is_kept = group < 0
    for _ in range(kept_groups):
        is_kept |= take_best(group_scores, group, (group < groups) & ~is_kept)

    place = tl.full(expert.shape, -1, tl.int32)
    for taken in range(top_k):
        place = tl.where(exists & take_best(ranking, expert, exists & is_kept[:, None] & (place < 0)), taken, place)
    if NORMALIZE:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + 1e-20
    tl.store(ids + token * top_k + place, expert, place >= 0)
    tl.store(weights + token * top_k + place, scale * scores, place >= 0)


def run(
    logits: Tensor,
    bias: Tensor,
    ids: Tensor,
    weights: Tensor,
    groups: int,
    kept_groups: int,
    normalize: bool,
    scale: float,
) -> None:
    (tokens, top_k), size = ids.shape, logits.shape[1] // groups
    sizes = logits.stride(0), groups, size, kept_groups, top_k
    tile = triton.next_power_of_2(groups), triton.next_power_of_2(size)
    route[tokens,](logits, bias, ids, weights, *sizes, scale, normalize, *tile)
