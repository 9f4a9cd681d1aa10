import torch
from torch import Tensor
from vllm.third_party.deep_gemm import fp8_fp4_paged_mqa_logits, get_num_sms, get_paged_mqa_logits_metadata

PAGE_SIZE, WIDTH = 64, 128
FOUR_BYTES = 0x01010101


def run(q: Tensor, weights: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, scores: Tensor) -> None:
    # sm_100 takes four ue8m0 scales for a key. They get the exponent of ours, and its mantissa multiplies the logits.
    pages = cache.clone()
    scales = pages[:, PAGE_SIZE * WIDTH :].view(torch.int32)
    mantissas = (scales & 0x7FFFFF | 127 << 23).view(torch.float32)
    scales.copy_((scales >> 23 & 0xFF) * FOUR_BYTES)
    # Each query is a row of its own, and `indices` says which rows share a request.
    (batch, queries), width = lengths.shape, scores.shape[-1]
    requests = torch.arange(batch, dtype=torch.int32, device=q.device).repeat_interleave(queries)
    seen, rows, table = lengths.reshape(-1, 1), q.flatten(0, 1)[:, None], page_table[requests]
    ones = torch.full(rows.shape[:-1], 127 * FOUR_BYTES, dtype=torch.int32, device=q.device)
    schedule = get_paged_mqa_logits_metadata(seen, PAGE_SIZE, get_num_sms(), indices=requests)
    keys, factors = pages.view(len(pages), PAGE_SIZE, 1, -1), weights.flatten(0, 1).float()
    logits = fp8_fp4_paged_mqa_logits((rows, ones), keys, factors, seen, table, schedule, width, indices=requests)
    # It leaves the logits past a query's length undefined.
    is_seen = torch.arange(width, device=q.device) < seen
    scores.copy_(torch.where(is_seen, logits * mantissas[table].flatten(1), -torch.inf).view_as(scores))
