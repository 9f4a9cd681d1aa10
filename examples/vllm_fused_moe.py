import torch
import triton.language as tl
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel as invoke

TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


def run(x: Tensor, x_scales: Tensor | None, w: Tensor, w_scales: Tensor | None, offsets: Tensor, out: Tensor) -> None:
    ends, is_fp8 = offsets.tolist(), x_scales is not None
    tiles = [(own, start) for own in range(len(w)) for start in range(ends[own], ends[own + 1], 16)]
    rows = [row if row < ends[own + 1] else len(x) for own, start in tiles for row in range(start, start + 16)]
    plan = (torch.tensor(own, device=x.device).int() for own in (rows, [own for own, _ in tiles], [len(rows)]))
    dtype, block = getattr(tl, str(out.dtype).removeprefix("torch.")), [128, 128] if is_fp8 else None
    invoke(x, w, out[None], x_scales, w_scales, None, *plan, False, 1, TILES, dtype, is_fp8, *[False] * 4, block)
