"""vLLM's grouped top-k, as its DeepSeek models call it."""

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk


def run(
    logits: Tensor,
    bias: Tensor | None,
    scoring: str,
    groups: int,
    kept_groups: int,
    top_k: int,
    normalize: bool,
    scale: float,
) -> dict[str, Tensor]:
    # It reads only the length of its first argument, the hidden states.
    weights, ids = grouped_topk(logits, logits, top_k, normalize, groups, kept_groups, scoring, scale, bias)
    return {"ids": ids, "weights": weights}
