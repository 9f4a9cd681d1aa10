"""V2 and V3 in vLLM's own model class and loader, as one prefill. Only the attention backend is a stand-in."""

import os
from typing import Any
from unittest.mock import patch

import torch

from engines import Job, vllm_runtime

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe import cpu_fused_moe
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import deepseek_v2

from recording import Recorder, Stages, observing
from traces import StandIn, Trace

_STAND_IN = StandIn("attention backend", "a torch softmax", ("attn.heads",))
_CONVERSIONS = (
    "layers.L.out is the layer's hidden states plus its residual, added in float32; vLLM adds them in the next norm.",
    "router.weights are multiplied by routed_scaling_factor in float32; vLLM's router leaves the factor out.",
)
_UNSCALING = (
    "attn_out, ffn_out and out, which vLLM holds divided by routed_scaling_factor, are multiplied by it in float32."
)


class _CausalAttention(torch.nn.Module):
    """Takes the place of vLLM's `Attention`: one sequence, computed in float32 and rounded once."""

    def __init__(self, heads: int, width: int, scale: float, **_backend_settings: Any) -> None:
        super().__init__()
        self.head_shape = (heads, width)
        self.scale = scale

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.reshape(-1, *self.head_shape).transpose(0, 1).float() for x in (query, key, value))
        logits = q @ k.mT * self.scale
        future = torch.ones_like(logits, dtype=torch.bool).triu(1)
        heads = logits.masked_fill(future, -torch.inf).softmax(-1) @ v
        return heads.transpose(0, 1).flatten(1).to(query.dtype)


def capture(job: Job) -> Trace:
    """Loads the checkpoint and traces it."""
    # With MLA on, the backend expands the latent, and the stand-in would have to. With it off, the model file does.
    os.environ["VLLM_MLA_DISABLE"] = "1"
    recorder = Recorder()
    positions = torch.tensor(job.model.positions)
    routings: list[tuple[torch.Tensor, torch.Tensor]] = []
    with vllm_runtime.configured(job, getattr(deepseek_v2, job.model.config["architectures"][0])) as settings:
        network, frequencies = _load(settings)
        recorder.output("embed", network.model.embed_tokens)
        for index, layer in enumerate(network.model.layers):
            prefix = f"layers.{index}."
            _watch_layer(recorder, prefix, layer)
            _watch_attention(recorder, prefix, layer.self_attn)
            _add_tables(recorder, prefix, frequencies, layer.self_attn.rotary_emb.cos_sin_cache[positions])
            if isinstance(layer.mlp, deepseek_v2.DeepseekV2MoE):
                _watch_router(recorder, prefix, layer.mlp, routings)
        with set_forward_context(None, settings), observing(cpu_fused_moe, "select_experts", routings.append):
            final = network(job.model.input_ids(), positions)
        recorder.add("final_norm", final)
        recorder.add("logits", network.compute_logits(final))

    factor = job.model.config["routed_scaling_factor"]
    stages = _scaled(recorder.stages(), factor, ".router.weights")
    if job.dtype != torch.float16:
        return Trace(stages, "interleaved", (_STAND_IN,), _CONVERSIONS)
    stages = _scaled(stages, factor, ".attn_out", ".ffn_out", ".out")
    return Trace(stages, "interleaved", (_STAND_IN,), (*_CONVERSIONS, _UNSCALING))


def _load(settings: Any) -> tuple[Any, torch.Tensor]:
    """The model, and the frequencies that went into its rotary table. The loader fails on an unloaded parameter."""
    rotary_embedding._ROPE_DICT.clear()  # Otherwise an earlier model's table is reused, and none is seen being built.
    tables: list[torch.Tensor] = []
    with (
        patch.object(deepseek_v2, "Attention", _CausalAttention),
        observing(rotary_embedding.DeepseekScalingRotaryEmbedding, "_compute_inv_freq", tables.append),
    ):
        network = get_model(vllm_config=settings)
    [frequencies] = tables
    return network, frequencies


def _scaled(stages: Stages, factor: float, *suffixes: str) -> Stages:
    return {name: value.float() * factor if name.endswith(suffixes) else value for name, value in stages.items()}


def _normed(result: Any) -> torch.Tensor:
    """A norm that was given a residual returns it too."""
    return result[0] if isinstance(result, tuple) else result


def _watch_layer(recorder: Recorder, prefix: str, layer: Any) -> None:
    recorder.output(prefix + "attn_in", layer.input_layernorm, _normed)
    recorder.output(prefix + "ffn_in", layer.post_attention_layernorm, _normed)
    # The sublayers' outputs are taken as they reach the residual, which is after the float16 scaling.
    recorder.input(prefix + "attn_out", layer.post_attention_layernorm)
    recorder.output(prefix + "ffn_out", layer, lambda result: result[0])
    recorder.output(prefix + "out", layer, lambda result: result[0].float() + result[1].float())


def _add_tables(recorder: Recorder, prefix: str, frequencies: torch.Tensor, rows: torch.Tensor) -> None:
    cos, sin = rows.chunk(2, -1)
    recorder.add(prefix + "rope.frequencies", frequencies)
    recorder.add(prefix + "rope.cos", cos)
    recorder.add(prefix + "rope.sin", sin)


def _watch_attention(recorder: Recorder, prefix: str, attention: Any) -> None:
    backend, plain = attention.attn, attention.qk_nope_head_dim
    recorder.add_number(prefix + "attn.softmax_scale", backend.scale)
    if attention.q_lora_rank is not None:
        recorder.output(prefix + "attn.q_latent", attention.q_a_layernorm)
    recorder.output(prefix + "attn.latent", attention.kv_a_layernorm)
    recorder.input(prefix + "attn.heads", attention.o_proj, lambda x: x.unflatten(-1, (attention.num_heads, -1)))

    def handed_over(_backend: Any, args: tuple[torch.Tensor, ...]) -> None:
        query, key, value = (x.reshape(-1, *backend.head_shape) for x in args)
        recorder.add(prefix + "attn.q_nope", query[..., :plain])
        recorder.add(prefix + "attn.q_rope", query[..., plain:])
        recorder.add(prefix + "attn.k_nope", key[..., :plain])
        recorder.add(prefix + "attn.k_rope", key[:, 0, plain:])  # Every head has a copy.
        recorder.add(prefix + "attn.values", value[..., : attention.v_head_dim])  # The rest is padding.

    backend.register_forward_pre_hook(handed_over)


def _watch_router(recorder: Recorder, prefix: str, moe: Any, routings: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    recorder.output(prefix + "router.logits", moe.gate, lambda result: result[0])
    recorder.output(prefix + "router.weights", moe, lambda _: routings[-1][0])
    recorder.output(prefix + "router.ids", moe, lambda _: routings[-1][1])
