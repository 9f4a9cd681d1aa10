"""SGLang's Triton decode attention, as aiconfigurator's `collector/sglang/collect_attn.py` times it.

Left out: the launch that stores the new token's key and value in the KV cache.
"""

from collections.abc import Callable
from pathlib import Path

import torch
import triton
from engine_file import load, stand_in
from rows import Row

MAX_SPLITS = 8


def prepare(release: Path, row: Row) -> Callable[[], object]:
    stand_in("sglang.srt.utils", is_hip=lambda: False)
    decode = load(release, "sglang.srt.layers.attention.triton_ops.decode_attention")
    metadata = load(release, "sglang.srt.layers.attention.triton_ops.metadata")
    batch, keys, heads, kv_heads, width, v_width = row.shape.values()

    lengths = torch.full((batch,), keys, dtype=torch.int32)
    splits = torch.zeros_like(lengths)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    # This is a single block, so a sample of it gives the true result.
    metadata.get_num_kv_splits_triton[(1,)](
        splits, lengths, batch, 1, heads, kv_heads, MAX_SPLITS, sms, max(256, triton.next_power_of_2(batch))
    )
    assert 1 <= splits.min().item() <= splits.max().item() <= MAX_SPLITS

    # Pages hold one token, each request's are consecutive, and the first is padding.
    slots = batch * keys + 1
    arguments = (
        torch.empty(batch, heads, width, dtype=torch.bfloat16),
        torch.empty(slots, kv_heads, width, dtype=torch.bfloat16),
        torch.empty(slots, kv_heads, v_width, dtype=torch.bfloat16),
        torch.empty(batch, heads, v_width, dtype=torch.bfloat16),
        torch.arange(0, slots, keys, dtype=torch.int32),
        torch.arange(1, slots, dtype=torch.int64),
        torch.empty(batch, heads, MAX_SPLITS, v_width),
        torch.empty(batch, heads, MAX_SPLITS),
        splits,
    )
    return lambda: decode.decode_attention_fwd(*arguments, MAX_SPLITS, width**-0.5, 1.0, 1.0, use_pdl=True)
