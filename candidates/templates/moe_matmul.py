"""The grouped GEMM of an MoE layer, with a transposed weight for each expert.

Parameters are filled by name: see `dsconform list moe/matmul`. Return the outputs, or fill them in place.
"""

import torch
from torch import Tensor


def scaled(codes: Tensor, scales: Tensor | None, rows: int, columns: int) -> Tensor:
    """A matrix with a scale for each block of `rows` by `columns`, in float32."""
    if scales is None:
        return codes.float()
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def weight(codes: Tensor, scales: Tensor | None) -> Tensor:
    if codes.dtype != torch.uint8:
        return scaled(codes, scales, 128, 128)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)  # e2m1, the low half of a byte first
    values = torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    return scaled(values, scales, 1, 32)


def run(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    offsets: Tensor,
    out: Tensor,
    swiglu: bool,
    limit: float = torch.inf,
) -> None:
    x = scaled(x, x_scales, 1, 128)
    for expert in range(len(w)):
        rows = slice(*offsets[expert : expert + 2].tolist())
        if rows.start == rows.stop:
            continue
        product = x[rows] @ weight(w[expert], None if w_scales is None else w_scales[expert]).T
        if swiglu:
            gate, up = product.chunk(2, -1)
            product = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        out[rows] = product
