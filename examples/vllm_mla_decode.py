"""vLLM's Triton MLA decode, through its own wrapper."""

import torch
from torch import Tensor
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd


def run(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    lse: Tensor,
    parts: Tensor,
    latent: int,
    page_size: int,
    softmax_scale: float,
    k_scale: float = 1.0,
) -> None:
    keys, scale = cache[:, :, None], torch.tensor(k_scale, device=q.device)
    tensors = q[:, 0], keys, keys[..., :latent], out[:, 0], lse[:, 0], page_table, lengths, parts
    decode_attention_fwd(*tensors, parts.shape[2], softmax_scale, page_size, k_scale=scale, v_scale=scale, is_mla=True)
