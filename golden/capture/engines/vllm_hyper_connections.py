"""V4's hyper-connections in vLLM's own model class, with everything between them replayed from transformers.

The pre and post steps are vLLM's torch ops, which demand bfloat16. The head has no torch op, so its Triton kernels
run in Triton's interpreter.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Read as each kernel is defined.

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from engines import Job, vllm_runtime

# isort: split
from vllm.model_executor.kernels.mhc.triton import hc_head_reduce_triton_kernel
from vllm.model_executor.layers import mhc
from vllm.models.deepseek_v4.cpu import model as deepseek_v4
from vllm.utils.torch_utils import set_default_torch_dtype

from recording import Recorder
from traces import StandIn, Trace

_REPLAYED = {"attn_norm": "attn_in", "attn": "attn_out", "ffn_norm": "ffn_in", "ffn": "ffn_out"}
_STAND_IN = StandIn(
    "norms, attention and experts", "transformers' values for the same checkpoint", tuple(_REPLAYED.values())
)
_CONVERSION = (
    "The head's Triton kernels ran in the interpreter, which is unreliable in bfloat16, "
    "so they were given the streams widened to float32 and head_hc.mixed is not rounded."
)


class _Replay(torch.nn.Module):
    """Takes the place of any module, and returns `value`."""

    def __init__(self, *_args: Any, **_keywords: Any) -> None:
        super().__init__()
        self.value: torch.Tensor | None = None

    def forward(self, *_inputs: Any) -> torch.Tensor | None:
        return self.value


class _ReplayedMoE(_Replay):
    """A class of its own, since vLLM's loader looks for MoE modules by type and reads this attribute."""

    is_fused_shared_expert_enabled = False


def head_in_triton(
    _op: Any, streams: torch.Tensor, fn: torch.Tensor, scale: torch.Tensor, base: torch.Tensor, *epsilons: float
) -> torch.Tensor:
    """Takes the place of `HCHeadOp`'s forward method."""
    mixed = torch.empty_like(streams[:, 0], dtype=torch.float32)
    hc_head_reduce_triton_kernel(streams.float(), fn, scale, base, mixed, *epsilons)
    return mixed


@contextmanager
def _without_compiled_ops() -> Iterator[None]:
    """The CUDA wheel lacks the compiled CPU ops that these layers would pick."""
    with (
        patch.multiple(deepseek_v4, DeepseekV4CPUAttention=_Replay, DeepseekV4MoE=_ReplayedMoE, RMSNorm=_Replay),
        patch.object(mhc.MHCPreOp, "forward_cpu", mhc.MHCPreOp.forward_native),
        patch.object(mhc.MHCPostOp, "forward_cpu", mhc.MHCPostOp.forward_native),
        patch.object(mhc.HCHeadOp, "forward_cpu", head_in_triton),
    ):
        yield


def capture(job: Job) -> Trace:
    """Loads the embedding and the hyper-connections, and traces them."""
    recorder = Recorder()
    with vllm_runtime.configured(job, deepseek_v4.DeepseekV4ForCausalLM) as settings, _without_compiled_ops():
        with set_default_torch_dtype(job.dtype):
            network = deepseek_v4.DeepseekV4Model(vllm_config=settings, prefix="model")
        _load(network, job)
        recorder.output("embed", network.embed_tokens)
        recorder.output("head_hc.mixed", network.hc_head_op)
        for index, layer in enumerate(network.layers):
            prefix = f"layers.{index}."
            for module, stage in _REPLAYED.items():
                getattr(layer, module).value = job.witness[prefix + stage]
                recorder.output(prefix + stage, getattr(layer, module))
            watch_connections(recorder, prefix, layer)
        network(job.model.input_ids(), torch.tensor(job.model.positions), None)
    return Trace(recorder.stages(), stand_ins=(_STAND_IN,), conversions=(_CONVERSION,))


def _load(network: Any, job: Job) -> None:
    weights = job.checkpoint.weights
    wanted = {name: tensor for name, tensor in weights.items() if "hc_" in name}
    loaded = network.load_weights((wanted | {"embed_tokens.weight": weights["embed.weight"]}).items())
    if missing := dict(network.named_parameters()).keys() - loaded:
        raise RuntimeError(f"vLLM left parameters unloaded: {sorted(missing)}")


def watch_connections(recorder: Recorder, prefix: str, layer: Any) -> None:
    """A layer calls each op twice: around attention, then around the experts."""
    connections, streams = iter(("attn_hc", "ffn_hc")), iter(("mid", "out"))

    def before(_op: Any, _args: Any, result: tuple[torch.Tensor, ...]) -> None:
        post, comb, mixed = result
        name = prefix + next(connections)
        recorder.add(f"{name}.post", post.squeeze(-1))
        recorder.add(f"{name}.comb", comb)
        recorder.add(f"{name}.mixed", mixed)

    layer.mhc_pre.register_forward_hook(before)
    layer.mhc_post.register_forward_hook(lambda _op, _args, result: recorder.add(prefix + next(streams), result))
