"""The weighted sum of each token's rows, and the shared expert's.

Parameters are filled by name: see `dsconform list moe/combine`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None, shared_scale: float = 1.0) -> Tensor:
    routed = torch.where(places[..., None] >= 0, weights[..., None] * rows[places], 0).sum(1)
    return routed if shared is None else routed + shared_scale * shared.float()
