"""Whole models in transformers, unmodified: a prefill, then cached decode steps."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from engines import Job
from recording import Recorder, observing
from traces import Trace

_DECODE_STEPS = 4


def capture(job: Job) -> Trace:
    """Loads the checkpoint and traces it."""
    network = _load(job)
    recorder = Recorder(batched=True)
    body = network.model
    is_v4 = network.config.model_type == "deepseek_v4"
    recorder.output("embed", body.embed_tokens)
    recorder.output("final_norm", body.norm)
    recorder.output("logits", network.lm_head)
    if is_v4:
        recorder.output("head_hc.mixed", body.hc_head)

    with ExitStack() as patches:
        rotations = _observe_rotations(network, patches)
        for index, layer in enumerate(body.layers):
            prefix = f"layers.{index}."
            _watch_layer(recorder, prefix, layer)
            watch = _watch_v4 if is_v4 else _watch_mla
            watch(recorder, prefix, layer, body.rotary_emb, rotations)
        _run(network, job, recorder)
    layout = "half_split" if network.config.model_type == "deepseek_v3" else "interleaved"
    return Trace(recorder.stages(), rotated_layout=layout)


def _load(job: Job) -> Any:
    network, report = AutoModelForCausalLM.from_pretrained(
        job.checkpoint,
        dtype=job.dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if problems := {kind: names for kind, names in report.items() if names}:
        raise RuntimeError(f"transformers did not load {job.model.name} whole: {problems}")
    return network.eval()


def _run(network: Any, job: Job, recorder: Recorder) -> None:
    tokens, positions = job.model.input_ids()[None], torch.tensor([job.model.positions])
    length = tokens.shape[1]
    cache, start = None, 0
    for step, end in enumerate(range(length - _DECODE_STEPS, length + 1)):
        cache = network(
            input_ids=tokens[:, start:end],
            position_ids=positions[:, start:end],
            # Without a mask, a gap in the positions can be taken for the start of another packed sequence.
            attention_mask=torch.ones(1, end, dtype=torch.long),
            cache=cache,
            use_cache=True,
        ).cache
        recorder.add_unbatched("step", torch.full((end - start,), step))
        start = end


def _observe_rotations(network: Any, patches: ExitStack) -> list[Any]:
    """A list that receives the results of the model file's rotation functions, which no module hook can see."""
    source = sys.modules[type(network).__module__]
    rotations: list[Any] = []
    for name in [name for name in vars(source) if name.startswith("apply_rotary")]:
        patches.enter_context(observing(source, name, rotations.append))
    return rotations


def _watch_layer(recorder: Recorder, prefix: str, layer: Any) -> None:
    recorder.output(prefix + "attn_in", layer.input_layernorm)
    recorder.output(prefix + "attn_out", layer.self_attn, lambda result: result[0])
    recorder.output(prefix + "ffn_in", layer.post_attention_layernorm)
    recorder.output(prefix + "ffn_out", layer.mlp)
    recorder.output(prefix + "out", layer)
    recorder.add_number(prefix + "attn.softmax_scale", layer.self_attn.scaling)

    def routed(_router: Any, _args: Any, result: tuple[torch.Tensor, ...]) -> None:
        for stage, value in zip(("logits", "weights", "ids"), result, strict=True):
            recorder.add_unbatched(f"{prefix}router.{stage}", value)

    if hasattr(layer.mlp, "gate"):
        layer.mlp.gate.register_forward_hook(routed)


def _add_rotation(recorder: Recorder, prefix: str, cos: Any, sin: Any, query: Any, key: Any) -> None:
    """`query` is `[1, H, T, d_r]` and `key` is `[1, 1, T, d_r]`."""
    recorder.add(prefix + "rope.cos", cos)
    recorder.add(prefix + "rope.sin", sin)
    recorder.add(prefix + "attn.q_rope", query.transpose(1, 2))
    recorder.add(prefix + "attn.k_rope", key[:, 0])


def _watch_mla(recorder: Recorder, prefix: str, layer: Any, rotary: Any, rotations: list[Any]) -> None:
    attention = layer.self_attn
    recorder.add_unbatched(prefix + "rope.frequencies", rotary.inv_freq)
    if attention.q_a_layernorm is not None:
        recorder.output(prefix + "attn.q_latent", attention.q_a_layernorm)
    recorder.output(prefix + "attn.latent", attention.kv_a_layernorm)
    recorder.input(prefix + "attn.heads", attention.o_proj, lambda x: x.unflatten(-1, (attention.num_heads, -1)))

    def attended(_attention: Any, _args: Any, keywords: dict[str, Any], _result: Any) -> None:
        table = keywords["position_embeddings"]
        # V3 holds a cosine and a sine table, each written twice over; V2 holds one complex table.
        cos, sin = (part.chunk(2, -1)[0] for part in table) if isinstance(table, tuple) else (table.real, table.imag)
        [(query, key)] = rotations
        rotations.clear()
        _add_rotation(recorder, prefix, cos, sin, query, key)

    attention.register_forward_hook(attended, with_kwargs=True)


def _watch_v4(recorder: Recorder, prefix: str, layer: Any, rotary: Any, rotations: list[Any]) -> None:
    for name in ("attn_hc", "ffn_hc"):
        connection = getattr(layer, name)
        recorder.output(f"{prefix}{name}.post", connection, lambda result: result[0])
        recorder.output(f"{prefix}{name}.comb", connection, lambda result: result[1])
        recorder.output(f"{prefix}{name}.mixed", connection, lambda result: result[2])
    recorder.input(prefix + "mid", layer.ffn_hc)

    attention = layer.self_attn
    recorder.add_unbatched(prefix + "rope.frequencies", getattr(rotary, f"{attention.rope_layer_type}_inv_freq"))
    recorder.output(prefix + "attn.q_latent", attention.q_a_norm)
    recorder.output(prefix + "attn.latent", attention.kv_norm)
    recorder.input(
        prefix + "attn.heads", attention.o_a_proj, lambda x: x.flatten(2).unflatten(-1, (attention.num_heads, -1))
    )

    def attended(_attention: Any, _args: Any, keywords: dict[str, Any], _result: Any) -> None:
        cos, sin = keywords["position_embeddings"][attention.rope_layer_type]  # Each entry is written twice in a row.
        query, key = (whole[..., -cos.shape[-1] :] for whole in rotations[:2])
        rotations.clear()
        _add_rotation(recorder, prefix, cos[..., ::2], sin[..., ::2], query, key)

    attention.register_forward_hook(attended, with_kwargs=True)
