import torch
from torch import Tensor
from vllm.third_party.deep_gemm import fp8_fp4_paged_mqa_logits, get_num_sms

PAGE_SIZE, SEGMENT = 64, 256


def prepare(lengths: Tensor) -> dict[str, Tensor]:
    """The schedule of `get_paged_mqa_logits_metadata`, which an engine makes once for all layers.

    That kernel's lanes read each other's prefix sums with no `__syncwarp`, and the emulator stops at the race.
    """
    segments = (lengths.flatten().long() + SEGMENT - 1) // SEGMENT
    ends, sms = segments.cumsum(0), get_num_sms()
    share, rest = divmod(int(ends[-1]), sms)
    # The last SMs get a segment more, and the entry after them marks the end.
    sm = torch.arange(sms + 1, device=lengths.device)
    firsts = sm * share + (sm - (sms - rest)).clamp(min=0)
    requests = torch.searchsorted(ends, firsts, right=True)
    starts = torch.cat([ends.new_zeros(1), ends])
    return {"schedule": torch.stack([requests, firsts - starts[requests]], 1).int()}


def run(
    q: Tensor, weights: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, schedule: Tensor, scores: Tensor
) -> None:
    width = scores.shape[-1]
    keys, factors = cache.view(len(cache), PAGE_SIZE, 1, -1), weights.flatten(0, 1).float()
    logits = fp8_fp4_paged_mqa_logits((q, None), keys, factors, lengths, page_table, schedule, width)
    # It leaves the logits past a query's length undefined.
    is_seen = torch.arange(width, device=q.device) < lengths.view(-1, 1)
    scores.copy_(torch.where(is_seen, logits, -torch.inf).view_as(scores))
