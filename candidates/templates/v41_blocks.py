"""The first level of V4.1's selection: each row's newest block of keys, and the others with the best maxima.

Parameters are filled by name: see `dsconform list v41/blocks`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(scores: Tensor, lengths: Tensor, row_starts: Tensor | None, ids: Tensor, block_size: int, top_k: int) -> None:
    ids.fill_(-1)
    for row in lengths.nonzero()[:, 0].tolist():
        start, length = 0 if row_starts is None else int(row_starts[row]), int(lengths[row])
        own = torch.nn.functional.pad(scores[row, start : start + length], (0, -length % block_size), value=-torch.inf)
        maxima = own.view(-1, block_size).amax(1)
        maxima[-1] = torch.inf
        best = maxima.topk(min(top_k, len(maxima))).indices
        ids[row, : len(best)] = best
