"""A batched GEMM, with a transposed weight for each head.

Parameters are filled by name: see `dsconform list layer/linear`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def run(x: Tensor, w: Tensor) -> Tensor:
    return torch.einsum("rhd,hcd->rhc", x.float(), w.float())
