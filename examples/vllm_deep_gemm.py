from itertools import pairwise

from torch import Tensor
from vllm.third_party.deep_gemm import fp8_gemm_nt


def run(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, offsets: Tensor, out: Tensor) -> None:
    for expert, rows in enumerate(slice(*ends) for ends in pairwise(offsets.tolist())):
        if rows.stop > rows.start:
            fp8_gemm_nt((x[rows], x_scales[rows]), (w[expert], w_scales[expert]), out[rows])
