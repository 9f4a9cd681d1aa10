"""The whole of V4 in vLLM's own model classes, in float32, with its Triton kernels in Triton's interpreter."""

import importlib
import os

os.environ["TRITON_INTERPRET"] = "1"  # Read as each kernel is defined.

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from engines import Job, vllm_runtime

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.mhc.torch import mhc_pre_delayed_torch
from vllm.model_executor.layers import mhc
from vllm.model_executor.layers.fused_moe.router import cpu_router, dsv4_topk
from vllm.models.deepseek_v4.cpu import model as deepseek_v4
from vllm.models.deepseek_v4.xpu import mtp

from engines.vllm_experts import Routing, running_experts, watch_routing
from engines.vllm_hyper_connections import head_in_triton, watch_connections
from engines.vllm_stand_ins import INDEX_KERNELS
from engines.vllm_v4_attention import GROUPED_PRODUCT, UNQUANTIZED, InterpretedAttention
from recording import Recorder, first, observing
from traces import Trace

_FLOAT32_PRE = (
    "The hyper-connections' pre step is vLLM's mhc_pre_delayed_torch, fed its own mix, "
    "as its other ops demand bfloat16."
)

with patch.object(dsv4_topk.current_platform, "is_cuda", return_value=True):
    importlib.reload(dsv4_topk)  # It defines its kernel only on a GPU.


class _PredictionBlock(deepseek_v4.DeepseekV4DecoderLayer):
    """The CPU's layer as the XPU's prediction module expects one. vLLM has no such module for CPUs."""

    def __init__(self, *settings: Any, aux_stream_list: None, **keywords: Any) -> None:
        super().__init__(*settings, **keywords)
        self.ffn.use_mega_moe, self.ffn.finalize_mega_moe_weights = False, lambda: None

    def hc_post(self, x: torch.Tensor, residual: torch.Tensor | None, *mixes: Any) -> Any:
        """The module asks for the last post step, which this layer has already made."""
        return x if residual is None else super().hc_post(x, residual, *mixes)


def _pre(_op: Any, **arguments: Any) -> tuple[torch.Tensor, ...]:
    *_, mix = mhc_pre_delayed_torch(**arguments)
    post, comb, mixed, _ = mhc_pre_delayed_torch(**arguments, pre_mix=mix)
    return post, comb, mixed


def _route(router_logits: Any, e_score_correction_bias: Any, routed_scaling_factor: float, **_settings: Any) -> Any:
    return dsv4_topk.dsv4_topk(router_logits, e_score_correction_bias, torch.int32, routed_scaling_factor)


@contextmanager
def without_compiled_ops() -> Iterator[None]:
    """The CUDA wheel lacks the compiled CPU ops that these layers would pick."""
    with (
        patch.object(deepseek_v4, "DeepseekV4CPUAttention", InterpretedAttention),
        patch.object(mtp, "DeepseekV4DecoderLayer", _PredictionBlock),
        patch.object(cpu_router, "_sqrtsoftplus_bias_topk", _route),
        patch.multiple(mhc.MHCPreOp, forward_cpu=_pre, forward_native=_pre),
        patch.object(mhc.MHCPostOp, "forward_cpu", mhc.MHCPostOp.forward_native),
        patch.multiple(mhc.HCHeadOp, forward_cpu=head_in_triton, forward_native=head_in_triton),
    ):
        yield


def capture(job: Job) -> Trace:
    """Loads the checkpoint and traces it. vLLM's hash router exists only as compiled code, so no layer may have one."""
    recorder, config = Recorder(), job.model.config
    routings: list[Routing] = []
    tokens, positions = job.model.input_ids(), torch.tensor(job.model.positions)
    with (
        vllm_runtime.configured(job, deepseek_v4.DeepseekV4ForCausalLM) as settings,
        without_compiled_ops(),
        running_experts(routings.append) as stand_ins,
        set_forward_context({}, settings),
    ):
        network = vllm_runtime.load(settings, deepseek_v4.DeepseekV4ForCausalLM, job.checkpoint.weights)
        recorder.output("embed", network.model.embed_tokens)
        recorder.output("head_hc.mixed", network.model.hc_head_op)
        recorder.output("final_norm", network.model.norm)
        for index, layer in enumerate(network.model.layers):
            _watch(recorder, f"layers.{index}.", layer, routings)
        recorder.add("logits", network.compute_logits(network(tokens, positions)))
        if config["num_nextn_predict_layers"]:
            streams = recorder.stages()[f"layers.{config['num_hidden_layers'] - 1}.out"]
            _predict(recorder, _load_predictor(job, settings), routings, tokens[1:], positions[:-1], streams[:-1])

    stand_ins += (GROUPED_PRODUCT, INDEX_KERNELS) if 4 in config["compress_ratios"] else (GROUPED_PRODUCT,)
    return Trace(recorder.stages(), stand_ins=stand_ins, adaptations=[UNQUANTIZED, _FLOAT32_PRE])


def _load_predictor(job: Job, settings: Any) -> Any:
    """The engine would lend it the main model's embedding and head."""
    weights = job.checkpoint.weights
    lent = {"mtp.0.emb.tok_emb.weight": weights["embed.weight"], "mtp.0.head.weight": weights["head.weight"]}
    own = {name: tensor for name, tensor in weights.items() if name.startswith("mtp.")}
    return vllm_runtime.load_predictor(settings, mtp.DeepSeekV4MTP, own | lent)


def _predict(recorder: Recorder, predictor: Any, routings: list[Routing], *inputs: torch.Tensor) -> None:
    [module] = predictor.model.layers.values()
    module.mtp_block.register_forward_pre_hook(
        lambda _block, _args, keywords: recorder.add("mtp.0.in", keywords["x"]), with_kwargs=True
    )
    _watch(recorder, "mtp.0.", module.mtp_block, routings)
    recorder.output("mtp.0.head_hc.mixed", module.hc_head_op)
    with observing(mtp, "_MTP_SHARED_HEAD_RMSNORM_KERNEL", lambda x: recorder.add("mtp.0.final_norm", x)):
        recorder.add("mtp.0.logits", predictor.compute_logits(predictor(*inputs)))


def _watch(recorder: Recorder, prefix: str, layer: Any, routings: list[Routing]) -> None:
    watch_connections(recorder, prefix, layer)
    for name in ("attn", "ffn"):
        recorder.output(f"{prefix}{name}_in", getattr(layer, f"{name}_norm"))
        recorder.output(f"{prefix}{name}_out", getattr(layer, name))
    recorder.output(prefix + "router.logits", layer.ffn.gate, first)
    watch_routing(recorder, prefix, layer.ffn, routings)
    if layer.attn.indexer:
        recorder.output(prefix + "indexer.ids", layer.attn.indexer.indexer_op)
