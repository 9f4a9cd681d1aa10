"""A GEMM with a transposed, block-scaled FP8 weight.

Parameters are filled by name: see `dsconform list fp8/matmul`. Return the outputs, or fill them in place.
"""

from torch import Tensor


def run(x: Tensor, codes: Tensor, scales: Tensor, block_rows: int, block_columns: int) -> Tensor:
    spread = scales.float().repeat_interleave(block_rows, 0).repeat_interleave(block_columns, 1)
    weight = codes.float() * spread[: codes.shape[0], : codes.shape[1]]
    return x.float() @ weight.T
