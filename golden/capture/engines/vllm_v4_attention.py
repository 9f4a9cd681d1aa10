"""vLLM's V4 attention in float32, as one prefill with nothing quantised.

vLLM has a subclass of `DeepseekV4Attention` for each platform, which picks kernels. This one picks those of its Triton
kernels that can be interpreted in float32, and does the scheduler's bookkeeping for one sequence.
"""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton.language
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4Indexer
from vllm.models.deepseek_v4.common.ops import cache_utils
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.models.deepseek_v4.xpu.xpu_qnorm_rope_kv_fp8_insert import xpu_qnorm_rope_kv_fp8_insert
from vllm.v1.attention.ops.rocm_aiter_mla_sparse import _sparse_attn_prefill_ragged_kernel

from engines.vllm_stand_ins import choose_keys
from recording import observing
from traces import StandIn

GROUPED_PRODUCT = StandIn("the batched product with wo_a", "torch, on vLLM's loaded weights", ("attn.wo_a",))
UNQUANTIZED = "Keys and compressed entries are taken from vLLM's kernels in float32, just before they quantise them."

_ENTRY_BYTES = 584


class _Entries:
    """Gives a compressor its caches at each call, and keeps the entries that its kernel computes."""

    def __init__(self, compressor: Any) -> None:
        self.rows: list[torch.Tensor] = []
        self._compressor, self._forward = compressor, compressor.forward
        compressor.forward = self._run

    def _run(self, projections: torch.Tensor, positions: torch.Tensor, rotary: Any) -> None:
        compressor, state = self._compressor, self._compressor.state_cache
        pages = len(positions) // state.block_size + 1
        state.kv_cache = torch.zeros(pages, state.block_size, state.state_dim)
        owner = compressor._static_forward_context[compressor.k_cache_prefix]
        owner.kv_cache = torch.zeros(1, len(positions), _ENTRY_BYTES, dtype=torch.uint8)
        metadata = get_forward_context().attn_metadata
        metadata[state.prefix] = SimpleNamespace(
            slot_mapping=positions,
            block_size=state.block_size,
            block_table=torch.arange(pages, dtype=torch.int32)[None],
            token_to_req_indices=torch.zeros(len(positions), dtype=torch.int32),
        )
        metadata[compressor.k_cache_prefix] = SimpleNamespace(slot_mapping=positions // compressor.compress_ratio)
        # The kernels' last step before quantising interleaves the rotated pairs.
        with observing(triton.language, "interleave", lambda entry: self.rows.append(torch.tensor(entry.handle.data))):
            self._forward(projections, positions, rotary)


class _Selection(torch.nn.Module):
    """Takes the place of `SparseAttnIndexer`."""

    def __init__(self, *settings: Any, compress_ratio: int, **_keywords: Any) -> None:
        super().__init__()
        self._chosen, self._ratio = settings[-1], compress_ratio
        self.keys: list[torch.Tensor] = []

    def forward(self, _x: torch.Tensor, q: torch.Tensor, _k: None, weights: torch.Tensor) -> torch.Tensor:
        visible = torch.arange(len(self.keys)) < torch.arange(1, len(q) + 1)[:, None] // self._ratio
        self._chosen[: len(q)] = choose_keys(q, torch.stack(self.keys), weights, visible, self._chosen.shape[1])
        return self._chosen[: len(q)]


class _Indexer(DeepseekV4Indexer):
    def __init__(self, *settings: Any, **keywords: Any) -> None:
        super().__init__(*settings, **keywords)
        self.indexer_op.keys = _Entries(self.compressor).rows

    def _get_attn_cls(self) -> type:
        return _Selection

    def _q_rope_quant(self, positions: Any, q: Any, rotary: Any, weights: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return rotary.forward_native(positions, q)[0], weights * self.softmax_scale * self.n_head**-0.5


class InterpretedAttention(DeepseekV4Attention):
    """Call it under a forward context whose attention metadata is a dictionary."""

    backend_cls = DeepseekV4SparseMLABackend

    def __init__(self, *settings: Any, **keywords: Any) -> None:
        super().__init__(*settings, **keywords)
        self._entries = _Entries(self.compressor).rows if self.compressor else []

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _get_indexer_cls(self, _settings: Any) -> type:
        return _Indexer

    def forward(self, positions: torch.Tensor, *inputs: Any) -> Any:
        if self.indexer:
            get_forward_context().attn_metadata[self.indexer.k_cache.prefix] = SimpleNamespace(
                max_seq_len=len(positions)
            )
        return super().forward(positions, *inputs)

    def _fused_qnorm_rope_kv_insert(self, q: torch.Tensor, kv: Any, positions: Any, _metadata: Any) -> torch.Tensor:
        with patch.object(cache_utils, "quantize_and_insert_k_cache") as insert:
            table = self.rotary_emb.cos_sin_cache
            xpu_qnorm_rope_kv_fp8_insert(q, kv, torch.empty(1), positions, positions, table, self.eps, 1)
        self._window = insert.call_args.args[0]
        return q

    def forward_mqa(self, q: torch.Tensor, _kv: Any, _positions: Any, output: torch.Tensor) -> None:
        (tokens, heads, width), entries = q.shape, len(self._entries)
        keys = torch.stack([*self._entries, *self._window])
        every_entry = torch.arange(entries, dtype=torch.int32).repeat(tokens, 1)
        chosen = self.topk_indices_buffer[:tokens] if self.indexer else every_entry
        bounds = torch.tensor([0, tokens], dtype=torch.int32)
        slots, _ = cache_utils.combine_topk_swa_indices(
            chosen,
            bounds,
            bounds[1:],
            bounds[1:],
            self.window_size,
            self.compress_ratio,
            chosen.shape[1],
            len(keys),
            entries,
        )
        starts = torch.nn.functional.pad((slots >= 0).sum(1).cumsum(0), (1, 0)).int()
        tensors = (q, keys, slots[slots >= 0], starts, self.attn_sink, output)
        sizes = (*q.stride(), *keys.stride(), *output.stride(), heads, width, len(keys))
        tiles = {"OUT_DV": width, "BLOCK_H": heads, "BLOCK_D": width, "BLOCK_K": 8}
        _sparse_attn_prefill_ragged_kernel[tokens, 1](
            *tensors, *sizes, self.scale, HAS_ATTN_SINK=True, IS_MXFP4=False, **tiles
        )

    def _o_proj(self, heads: torch.Tensor, positions: torch.Tensor) -> Any:
        runs = self.wo_a.grouped_input(
            heads,
            positions,
            self.rotary_emb.cos_sin_cache,
            n_groups=self.n_groups,
            heads_per_group=self.n_heads // self.n_groups,
            nope_dim=self.nope_head_dim,
            rope_dim=self.rope_head_dim,
        )
        matrices = self.wo_a.weight.unflatten(0, (self.n_groups, -1))
        return self.wo_b(torch.einsum("tgd,grd->tgr", runs, matrices).flatten(1))
