import torch
from tokenspeed_mla import tokenspeed_mla_decode
from torch import Tensor

WORKSPACE_BYTES = 64 << 20


def run(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    softmax_scale: float,
    out: Tensor,
    lse: Tensor,
    k_scale: float | None = None,
) -> None:
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.int8, device=q.device)
    latent, longest, scale = out.shape[-1], page_table.shape[1] * cache.shape[1], k_scale or 1.0
    arguments = (q.to(cache.dtype), cache, workspace, latent, q.shape[-1] - latent, page_table, lengths, longest)
    lse.copy_(tokenspeed_mla_decode(*arguments, softmax_scale * scale, scale, out, return_lse=True)[1])
