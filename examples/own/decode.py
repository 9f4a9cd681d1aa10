"""`mla/decode` as an operation of your own: attention with absorbed weights, over a paged KV cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

PAGE_SIZE = 64


def reference(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, latent: int, softmax_scale: float, k_scale: float = 1
) -> dict[str, Tensor]:
    outs, lses, queries = [], [], q.shape[1]
    for own, pages, length in zip(q, page_table, lengths.tolist(), strict=True):
        used = pages[: -(-length // cache.shape[1])]
        entries = k_scale * cache[used].flatten(0, 1)[:length].float()
        logits = softmax_scale * (own.float() @ entries.T)  # [queries, heads, keys]
        last_seen = length - queries + torch.arange(queries)
        logits = logits.masked_fill(torch.arange(length) > last_seen[:, None, None], -torch.inf)
        # A query that sees no key gives 0.
        outs.append(logits.softmax(-1).nan_to_num(0.0) @ entries[:, :latent])
        lses.append(logits.logsumexp(-1))
    return {"out": torch.stack(outs).to(q.dtype), "lse": torch.stack(lses)}


def case(
    lengths: list[int], dtype: torch.dtype, queries: int = 1, heads: int = 16, spread: float = 1.0
) -> dict[str, Any]:
    width = -(-max(lengths) // PAGE_SIZE)
    page_table = torch.randperm(len(lengths) * width).view(-1, width)
    cache = torch.randn(len(lengths) * width, PAGE_SIZE, 576)
    for pages, length in zip(page_table, lengths, strict=True):
        unused = torch.arange(length, width * PAGE_SIZE)
        cache[pages[unused // PAGE_SIZE], unused % PAGE_SIZE] = torch.nan
    return {
        "q": (spread * torch.randn(len(lengths), queries, heads, 576)).to(dtype),
        "cache": cache.to(dtype),
        "page_table": page_table.int(),
        "lengths": torch.tensor(lengths, dtype=torch.int32),
        "softmax_scale": 192**-0.5,
        "latent": 512,
        # Only the kernel takes these.
        "queries": queries,
        "page_size": PAGE_SIZE,
    }


def inputs(seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", case([200, 64, 333], torch.bfloat16)
    yield "plain", case([70, 129], torch.float16)
    yield "plain-two-queries", case([65, 130], torch.bfloat16, queries=2, heads=20)
    yield "empty-and-short", case([0, 1, 5], torch.bfloat16)
    yield "peaked", case([300], torch.bfloat16, spread=30.0)
    fp8 = case([150], torch.bfloat16)
    yield "fp8-cache", fp8 | {"cache": (fp8["cache"] / 0.3).to(torch.float8_e4m3fn), "k_scale": 0.3}
