from itertools import pairwise

import torch
from torch import Tensor
from vllm.third_party.deep_gemm import fp8_fp4_gemm_nt

from dsconform import Unsupported


def run(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, offsets: Tensor, out: Tensor) -> None:
    is_fp4, w_scales = w.dtype == torch.uint8, w_scales.float()
    if any((scales[scales > 0].frexp().mantissa != 0.5).any() for scales in (x_scales, w_scales)):
        raise Unsupported("Blackwell's tensor cores take scales that are powers of two")
    codes, blocks = (w.view(torch.int8), (1, 32)) if is_fp4 else (w, (128, 128))
    for expert, rows in enumerate(slice(*ends) for ends in pairwise(offsets.tolist())):
        if rows.stop > rows.start:
            a, b = (x[rows], x_scales[rows]), (codes[expert], w_scales[expert])
            fp8_fp4_gemm_nt(a, b, out[rows], recipe_a=(1, 128), recipe_b=blocks)
