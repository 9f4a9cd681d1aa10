"""V1 to V3.2 in vLLM's own model classes and loaders, as one prefill, with stand-ins for the GPU kernels."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from engines import Checkpoint, Job, vllm_runtime
from engines.vllm_runtime import RELEASE

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor import models
from vllm.model_executor.models import deepseek_mtp

from engines import vllm_stand_ins as stand_ins
from engines.vllm_experts import Routing, running_experts, watch_routing
from engines.vllm_stages import RESIDUAL_CONVERSION, add_tables, watch_layer
from recording import Recorder, Stages, first
from traces import StandIn, Trace

_ROUTED_SCALE = (
    "router.weights are multiplied by routed_scaling_factor in float32; vLLM's router leaves the factor out."
)
_UNSCALING = (
    "attn_out, ffn_out and out, which vLLM holds divided by routed_scaling_factor, are multiplied by it in float32."
)
# Release 0.9 takes sampling metadata too; without any, it keeps every row.
_NO_SAMPLING = (None,) if RELEASE == (0, 9) else ()


def capture(job: Job) -> Trace:
    """Loads the checkpoint and traces it."""
    config = job.model.config
    is_v1, is_sparse = config["model_type"] == "deepseek", "index_topk" in config
    # With MLA on, the backend expands the latent, so the stand-in must. With it off, the model file does.
    os.environ["VLLM_MLA_DISABLE"] = "0" if is_sparse else "1"
    if RELEASE == (0, 35):
        _respell(job.checkpoint)
    model_class = _model_class(config["architectures"][0])
    tracer = _Tracer(job)
    with (
        vllm_runtime.configured(job, model_class) as settings,
        _attending(model_class, is_sparse) as attention_stand_ins,
        running_experts(tracer.routings.append, is_v1) as expert_stand_ins,
    ):
        final_norm = tracer.run_main(settings, model_class)
        if config["num_nextn_predict_layers"]:
            tracer.run_prediction(settings, final_norm)

    factor, conversions = config.get("routed_scaling_factor", 1.0), [RESIDUAL_CONVERSION, _ROUTED_SCALE]
    stages = _scaled(tracer.recorder.stages(), factor, ".router.weights")
    if job.dtype == torch.float16:
        stages = _scaled(stages, factor, ".attn_out", ".ffn_out", ".out")
        conversions.append(_UNSCALING)
    layout = "half_split" if is_v1 else "interleaved"
    return Trace(stages, layout, attention_stand_ins + expert_stand_ins, tuple(conversions))


def _respell(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    if (config["rope_scaling"] or {}).pop("apply_yarn_scaling", True) is False:
        config["rope_scaling"]["attention_factor"] = 1.0
        checkpoint.adaptations.append("apply_yarn_scaling = false is given as attention_factor = 1.")
    if "indexer_types" in config:
        config["index_topk_pattern"] = "".join(kind[0].upper() for kind in config["indexer_types"])
        checkpoint.adaptations.append("indexer_types is also given as index_topk_pattern.")


def _model_class(architecture: str) -> type:
    """The class that vLLM's registry names. `configured` then replaces that entry by the class itself."""
    model_class: type = models.ModelRegistry.models[architecture].load_model_cls()
    return model_class


@contextmanager
def _attending(model_class: type, is_sparse: bool) -> Iterator[tuple[StandIn, ...]]:
    source = model_class.__module__
    replacements: dict[str, Any] = {f"{source}.Attention": stand_ins.CausalAttention}
    if is_sparse:
        replacements = {
            "vllm.model_executor.layers.mla.MLAAttention": stand_ins.SparseLatentAttention,
            f"{source}.SparseAttnIndexer": stand_ins.IndexSelection,
            f"{source}.per_token_group_quant_fp8": stand_ins.unquantized,
        }
    with ExitStack() as patches:
        for target, replacement in replacements.items():
            patches.enter_context(patch(target, replacement))
        yield (stand_ins.ATTENTION, stand_ins.INDEX_KERNELS) if is_sparse else (stand_ins.ATTENTION,)


def _scaled(stages: Stages, factor: float, *suffixes: str) -> Stages:
    return {name: value.float() * factor if name.endswith(suffixes) else value for name, value in stages.items()}


class _Tracer:
    """Runs the networks of one job, and records them."""

    def __init__(self, job: Job) -> None:
        self.recorder = Recorder()
        self.routings: list[Routing] = []
        self._job = job
        self._tokens, self._positions = job.model.input_ids(), torch.tensor(job.model.positions)

    def run_main(self, settings: Any, model_class: type) -> torch.Tensor:
        network = vllm_runtime.load(settings, model_class, self._job.checkpoint.weights)
        self.recorder.output("embed", network.model.embed_tokens)
        for index, layer in enumerate(network.model.layers):
            self._watch(f"layers.{index}.", layer, self._positions)
        with set_forward_context(None, settings):
            final_norm = network(self._tokens, self._positions)
        self.recorder.add("final_norm", final_norm)
        self.recorder.add("logits", network.compute_logits(final_norm, *_NO_SAMPLING))
        return final_norm

    def run_prediction(self, settings: Any, final_norm: torch.Tensor) -> None:
        """Row t pairs the main model's state at t with token t + 1, as vLLM's proposer does."""
        network = vllm_runtime.load_predictor(settings, deepseek_mtp.DeepSeekMTP, self._job.checkpoint.weights)
        [module] = network.model.layers.values()
        self.recorder.output("mtp.0.in", module.eh_proj)
        self._watch("mtp.0.", module.mtp_block, self._positions[:-1])
        with set_forward_context(None, settings):
            stream = first(network(self._tokens[1:], self._positions[:-1], final_norm[:-1]))
        self.recorder.output("mtp.0.final_norm", module.shared_head)
        self.recorder.add("mtp.0.logits", network.compute_logits(stream, *_NO_SAMPLING))

    def _watch(self, prefix: str, layer: Any, positions: torch.Tensor) -> None:
        recorder, attention = self.recorder, layer.self_attn
        watch_layer(recorder, prefix, layer)
        add_tables(recorder, prefix, attention.rotary_emb, positions)
        if hasattr(layer.mlp, "gate"):
            watch_routing(recorder, prefix, layer.mlp, self.routings)

        backend = attention.mla_attn.mla_attn if hasattr(attention, "mla_attn") else attention.attn
        recorder.add_number(prefix + "attn.softmax_scale", backend.scale)
        recorder.arguments(prefix + "attn.", backend, lambda *inputs: self._handed_over(attention, backend, *inputs))
        if indexer := getattr(attention, "indexer", None):
            selection = indexer.indexer_op
            recorder.arguments(prefix + "indexer.", selection, lambda _x, q, k, gamma: {"q": q, "k": k, "gamma": gamma})
            recorder.output(prefix + "indexer.ids", selection)

    def _handed_over(self, attention: Any, backend: Any, *inputs: torch.Tensor) -> Stages:
        """The stages among the inputs of an attention backend."""
        if isinstance(backend, stand_ins.SparseLatentAttention):
            query, _, key = inputs
            stages = {"k_rope": key[:, 0]}
        else:
            query, key, value = (backend.by_head(x) for x in inputs)
            if not hasattr(attention, "kv_lora_rank"):
                return {"q_rope": query, "k_rope": key, "values": value}
            k_nope, k_rope = key.tensor_split([attention.qk_nope_head_dim], -1)
            # Every head has a copy of the rotated key, and the values are padded.
            stages = {"k_nope": k_nope, "k_rope": k_rope[:, 0], "values": value[..., : attention.v_head_dim]}
        if "llama_4_scaling" in self._job.model.config:
            return stages | {"q_grown": query}
        q_nope, q_rope = query.tensor_split([attention.qk_nope_head_dim], -1)
        return stages | {"q_nope": q_nope, "q_rope": q_rope}
