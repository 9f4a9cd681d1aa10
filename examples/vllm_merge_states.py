"""vLLM's Triton merge of a prefix's attention with a suffix's, through its own wrapper."""

from torch import Tensor
from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states


def run(parts: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor) -> None:
    (prefix, suffix), (prefix_lse, suffix_lse) = parts, part_lse
    merge_attn_states(out, prefix, prefix_lse, suffix, suffix_lse, lse)
