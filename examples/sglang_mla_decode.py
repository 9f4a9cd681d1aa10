import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd  # noqa: F401


def prepare(page_table: torch.Tensor, lengths: torch.Tensor, page_size: int, splits: int = 0) -> dict[str, object]:
    slots = (page_table.long()[:, :, None] * page_size + torch.arange(page_size, device=lengths.device)).flatten(1)
    is_seen = torch.arange(slots.shape[1], device=lengths.device) < lengths[:, None]
    seen = torch.cat([slots[is_seen], slots[~is_seen]])
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    return {"starts": starts, "seen": seen, "counts": torch.full_like(lengths, splits or 4)}
