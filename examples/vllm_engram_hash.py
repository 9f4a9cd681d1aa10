from types import SimpleNamespace

import torch
from torch import Tensor
from vllm.models.deepseek_v41.common.engram import NgramHashState


def run(
    token_ids: Tensor,
    starts: Tensor,
    history: Tensor,
    classes: Tensor,
    multipliers: Tensor,
    primes: Tensor,
    pad_token: int,
    image_token: int = -2,
) -> Tensor:
    # The module's constructor needs a tokenizer, and `forward` only these.
    module = SimpleNamespace(
        token_map=classes,
        pad_id=int(classes[pad_token]),
        multipliers=multipliers[None],
        primes=primes,
        offsets=primes.flatten().cumsum(0) - primes.flatten(),
    )
    shifts = (history >= 0).sum(1) - starts[:-1]
    positions = torch.arange(len(token_ids)) + shifts.repeat_interleave(starts.diff())
    rows: Tensor = NgramHashState.forward(
        module, token_ids, positions, starts, token_ids == image_token, history, history == image_token
    )
    return rows
