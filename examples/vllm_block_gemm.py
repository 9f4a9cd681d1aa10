from itertools import pairwise

from torch import Tensor
from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm as gemm


def run(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, offsets: Tensor, out: Tensor) -> None:
    for expert, rows in enumerate(slice(*ends) for ends in pairwise(offsets.tolist())):
        if rows.stop > rows.start:
            out[rows] = gemm(x[rows].contiguous(), w[expert], x_scales[rows], w_scales[expert], [128, 128], out.dtype)
