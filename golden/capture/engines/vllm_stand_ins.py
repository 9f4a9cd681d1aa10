"""Plain torch in place of the vLLM kernels that need a GPU. Each handles one sequence, in float32, and rounds once."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from traces import StandIn

ATTENTION = StandIn("attention backend", "a torch softmax", ("attn.heads",))
INDEX_KERNELS = StandIn(
    "the indexer's kernels for FP8 queries, scoring and top-k", "torch, with nothing quantised", ("indexer.ids",)
)
EXPERT_PRODUCTS = StandIn("the routed experts' kernel", "torch, on vLLM's loaded weights", ("ffn.routed",), "moe")


def _causal(tokens: int) -> torch.Tensor:
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, visible: torch.Tensor) -> torch.Tensor:
    """From `[T, H, width]` to `[T, H * d_v]`."""
    queries, keys, values = (x.transpose(0, 1).float() for x in (q, k, v))
    heads = (queries @ keys.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ values
    return heads.transpose(0, 1).flatten(1).to(q.dtype)


class CausalAttention(torch.nn.Module):
    """Takes the place of `Attention`."""

    def __init__(self, heads: int, width: int, scale: float, **_backend_settings: Any) -> None:
        super().__init__()
        self.width, self.scale = width, scale

    def by_head(self, x: torch.Tensor) -> torch.Tensor:
        """`[T, heads, width]`."""
        return x.reshape(len(x), -1, self.width)

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        q, k, v = (self.by_head(x) for x in (query, key, value))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return _attend(q, k, v, self.scale, _causal(len(q)))


class SparseLatentAttention(torch.nn.Module):
    """Takes the place of `MLAAttention`, over the keys that the latest indexer chose."""

    impl = SimpleNamespace(record_logical_topk_ready=lambda: None)  # Orders GPU streams.

    def __init__(self, scale: float, qk_nope_head_dim: int, kv_b_proj: Any, indexer: Any, **settings: Any) -> None:
        super().__init__()
        self.scale, self._plain_width = scale, qk_nope_head_dim
        self._expand = kv_b_proj.forward
        self._chosen = indexer.topk_indices_buffer if indexer else settings["topk_indices_buffer"]

    def forward(self, q: torch.Tensor, latent: torch.Tensor, k_rope: torch.Tensor, **_settings: Any) -> torch.Tensor:
        tokens, heads, _ = q.shape
        expanded = self._expand(latent)[0].view(tokens, heads, -1)
        k_nope, values = expanded.tensor_split([self._plain_width], -1)
        visible = (self._chosen[:tokens, :, None] == torch.arange(tokens)).any(1)
        return _attend(q, torch.cat([k_nope, k_rope.expand(-1, heads, -1)], -1), values, self.scale, visible)


def unquantized(x: torch.Tensor, *_settings: Any, **_keywords: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the place of `per_token_group_quant_fp8`: the values as they are, and scales of 1."""
    return x, torch.ones(len(x), 1)


def choose_keys(q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, visible: torch.Tensor, count: int) -> Any:
    """The `count` best visible keys `[S, d]` for each query `[T, H, d]`, padded with -1."""
    scores = ((q.float() @ k.float().T).relu() * weights[..., None]).sum(1)
    best = scores.masked_fill(~visible, -torch.inf).topk(count)
    return best.indices.masked_fill(best.values.isneginf(), -1).int()


class IndexSelection(torch.nn.Module):
    """Takes the place of `SparseAttnIndexer`, whose last positional argument is the buffer for its choice."""

    def __init__(self, *settings: Any, **_keywords: Any) -> None:
        super().__init__()
        self._chosen = settings[-1]

    def forward(self, _x: torch.Tensor, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self._chosen[: len(q)] = choose_keys(q, k, weights, _causal(len(q)), self._chosen.shape[1])
        return self._chosen[: len(q)]


def routed_experts(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    activation: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The weighted sum of each token's experts `ids`, whose matrices are stacked."""
    inner = activation(torch.einsum("tkid,td->tki", gate_up[ids].float(), x.float()))
    return torch.einsum("tkdi,tki,tk->td", down[ids].float(), inner, weights.float()).to(x.dtype)
