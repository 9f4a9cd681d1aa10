"""Gathers rows of one shard of Engram's FP8 table. The rows of other shards are zeros.

Parameters are filled by name: see `dsconform list engram/lookup`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(table: Tensor, scales: Tensor, rows: Tensor, first_row: int) -> Tensor:
    own = rows.long() - first_row
    is_held = (own >= 0) & (own < len(table))
    codes, exponents = (part.view(torch.uint8)[own * is_held] for part in (table, scales))
    values = codes.view(torch.float8_e4m3fn).float() * (exponents - 127.0).exp2().repeat_interleave(32, -1)
    return values * is_held[..., None]
