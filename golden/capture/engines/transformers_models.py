"""Whole models in transformers, unmodified: a prefill, then cached decode steps."""

import re
import sys
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from dsconform.capture import drafts
from engines import Checkpoint, Job
from layouts import prediction_layers
from recording import Recorder, first, observing
from traces import Trace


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
    layout = "interleaved" if is_v4 or network.config.model_type == "deepseek_v2" else "half_split"
    trace = Trace(recorder.stages(), rotated_layout=layout)
    if steps := job.model.config["num_nextn_predict_layers"]:
        trace.stages |= drafts.stages(drafts.load(network, steps), job.model.input_ids(), trace.stages["final_norm"])
        trace.adaptations.append(
            "MtpModel is told the layers that hold the modules, since it expects them at layer 61."
        )
        trace.conversions = ("The second draft step's last row is dropped, since it reads a drafted token.",)
    return trace


def _adapt_mistral(checkpoint: Checkpoint) -> None:
    rotation, growth = checkpoint.config["rope_scaling"], checkpoint.config.pop("llama_4_scaling")
    if growth["original_max_position_embeddings"] != rotation["original_max_position_embeddings"]:
        raise ValueError("transformers takes the length of llama-4 scaling from YaRN")
    rotation |= {"llama_4_scaling_beta": growth["beta"], "rope_theta": checkpoint.config.pop("rope_theta")}
    checkpoint.config["rope_parameters"] = checkpoint.config.pop("rope_scaling")
    checkpoint.adaptations.append("llama_4_scaling.beta is given as rope_parameters.llama_4_scaling_beta.")

    weights, experts = checkpoint.weights, range(checkpoint.config["n_routed_experts"])
    for prefix in {found[0] for name in weights if (found := re.match(r".*\.experts\.", name))}:
        gate, up, down = (
            torch.stack([weights.pop(f"{prefix}{expert}.{matrix}_proj.weight") for expert in experts])
            for matrix in ("gate", "up", "down")
        )
        weights |= {prefix + "gate_up_proj": torch.cat([gate, up], 1), prefix + "down_proj": down}
    checkpoint.adaptations.append("The experts' matrices are stacked.")


def _add_empty_shared_experts(checkpoint: Checkpoint) -> None:
    checkpoint.config["n_shared_experts"] = 0
    hidden = checkpoint.config["hidden_size"]
    for router in [name for name in checkpoint.weights if name.endswith(".gate.weight")]:
        for matrix, shape in {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}.items():
            checkpoint.weights[router.replace(".gate.", f".shared_experts.{matrix}_proj.")] = torch.empty(shape)
    checkpoint.adaptations.append(
        "The checkpoint has shared experts of width 0, since transformers always builds them."
    )


def _load(job: Job) -> Any:
    config = job.model.config
    if config["model_type"] == "mistral4":
        _adapt_mistral(job.checkpoint)
    if not config.get("n_shared_experts", 1):
        _add_empty_shared_experts(job.checkpoint)
    network, report = getattr(
        transformers, config["architectures"][0], transformers.AutoModelForCausalLM
    ).from_pretrained(
        job.checkpoint.write(),
        dtype=job.dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    modules = tuple(f"model.layers.{layer}." for layer in prediction_layers(config))
    report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not name.startswith(modules)]
    if problems := {kind: names for kind, names in report.items() if names}:
        raise RuntimeError(f"transformers did not load {job.model.name} whole: {problems}")
    return network.eval()


def _run(network: Any, job: Job, recorder: Recorder) -> None:
    tokens, positions = job.model.input_ids()[None], torch.tensor([job.model.positions])
    cache, start = None, 0
    for step, end in enumerate(job.model.step_ends()):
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
    recorder.output(prefix + "attn_out", layer.self_attn, first)
    recorder.output(prefix + "ffn_in", layer.post_attention_layernorm)
    recorder.output(prefix + "ffn_out", layer.mlp)
    recorder.output(prefix + "out", layer, first)
    recorder.add_number(prefix + "attn.softmax_scale", layer.self_attn.scaling)

    def routed(_router: Any, _args: Any, result: tuple[torch.Tensor, ...]) -> None:
        for stage, value in zip(("logits", "weights", "ids"), result, strict=True):
            recorder.add_unbatched(f"{prefix}router.{stage}", value)

    for name, module in layer.named_modules():
        if name.endswith(".indexer"):
            recorder.output(prefix + "indexer.ids", module, lambda ids: ids.int())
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
        query, key = rotations[0]  # An indexer's rotation comes second.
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
