"""The rows of Engram's table that each token looks up, from a hash of its n-grams.

Parameters are filled by name: see `dsconform list engram/hash`. Return the outputs, or fill them in place.
"""

import itertools

import torch
from torch import Tensor


def run(
    token_ids: Tensor,
    starts: Tensor,
    history: Tensor,
    classes: Tensor,
    multipliers: Tensor,
    primes: Tensor,
    rows: Tensor,
    ngram: int,
    pad_token: int,
    image_token: int = -1,
) -> None:
    offsets = primes.flatten().cumsum(0) - primes.flatten()
    for sequence, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start == end:
            continue
        # Column s of a token's window is the token s places back.
        windows = torch.cat([history[sequence].flip(0), token_ids[start:end]]).unfold(0, ngram, 1).flip(1)
        pads = ((windows < 0) | (windows == image_token)).cumsum(1) > 0
        terms = classes[windows.masked_fill(pads, pad_token)] * multipliers
        hashes = torch.stack(list(itertools.accumulate(terms.unbind(1), torch.bitwise_xor))[1:], 1)
        rows[start:end] = (hashes[..., None] % primes).flatten(1) + offsets
