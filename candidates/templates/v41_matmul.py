"""A GEMM of MXFP8 activations with an FP8 weight that has a ue8m0 scale for each block of 32 by 32.

Parameters are filled by name: see `dsconform list v41/matmul`. Return the outputs, or fill them in place.
"""

from torch import Tensor


def run(x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    spread = scales.float().repeat_interleave(32, 0)[: len(codes)].repeat_interleave(32, 1)
    return (x.float() * x_scales.float().repeat_interleave(32, 1)) @ (codes.float() * spread).T
