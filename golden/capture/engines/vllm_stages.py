"""Where the stages of V1 to V3.2 lie in vLLM's layers, whatever runs those layers."""

from typing import Any

import torch

from recording import Recorder, first

RESIDUAL_CONVERSION = (
    "layers.L.out is the layer's hidden states plus its residual, added in float32; vLLM adds them in the next norm."
)


def watch_layer(recorder: Recorder, prefix: str, layer: Any) -> None:
    """Records what does not depend on the attention backend or on the experts' kernel."""
    recorder.output(prefix + "attn_in", layer.input_layernorm, first)
    recorder.output(prefix + "ffn_in", layer.post_attention_layernorm, first)
    # The sublayers' outputs are taken as they reach the residual, which is after the float16 scaling.
    recorder.input(prefix + "attn_out", layer.post_attention_layernorm)
    recorder.output(prefix + "ffn_out", layer, first)
    recorder.output(prefix + "out", layer, lambda result: result[0].float() + result[1].float())
    if hasattr(layer.mlp, "gate"):
        recorder.output(prefix + "router.logits", layer.mlp.gate, first)

    attention = layer.self_attn
    for stage, norm in {"q_latent": "q_a_layernorm", "latent": "kv_a_layernorm"}.items():
        if hasattr(attention, norm):
            recorder.output(f"{prefix}attn.{stage}", getattr(attention, norm))
    recorder.input(prefix + "attn.heads", attention.o_proj, lambda x: x.unflatten(-1, (attention.num_heads, -1)))


def add_tables(recorder: Recorder, prefix: str, rotary: Any, positions: torch.Tensor) -> None:
    """Records the rows of the rotary table, and the frequencies that went into it."""
    cos, sin = rotary.cos_sin_cache[positions].chunk(2, -1)
    recorder.add(prefix + "rope.frequencies", rotary._compute_inv_freq(getattr(rotary, "scaling_factor", rotary.base)))
    recorder.add(prefix + "rope.cos", cos)
    recorder.add(prefix + "rope.sin", sin)
