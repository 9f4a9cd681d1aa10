"""Rows times a transposed weight in FP8 blocks.

Parameters are filled by name: see `dsconform list fp8/matmul`. Return the outputs, or fill them in place.
"""

from torch import Tensor


def scaled(codes: Tensor, scales: Tensor | None, rows: int, columns: int) -> Tensor:
    """A matrix with a scale for each block of `rows` by `columns`, in float32."""
    if scales is None:
        return codes.float()
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def run(
    x: Tensor, x_scales: Tensor | None, codes: Tensor, scales: Tensor, block_rows: int, block_columns: int
) -> Tensor:
    return scaled(x, x_scales, 1, 128) @ scaled(codes, scales, block_rows, block_columns).T
