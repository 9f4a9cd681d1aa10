"""Runs each vLLM release's mixture of experts without compiled kernels, and reports what its router chose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from engines.vllm_runtime import RELEASE

# isort: split
from vllm.model_executor.layers.activation import SiluAndMul

from engines.vllm_stand_ins import EXPERT_PRODUCTS, routed_experts
from recording import Recorder, observing
from traces import StandIn

Routing = tuple[torch.Tensor, torch.Tensor]
"""Weights and ids, `[T, k]`."""
Observer = Callable[[Routing], None]

_V1_ROUTER = StandIn(
    "the CUDA kernel for V1's routing",
    "vLLM's grouped router, with one group",
    ("router.ids", "router.weights"),
    "routing",
)


def _module(name: str) -> Any:
    return import_module(f"vllm.model_executor.layers.fused_moe.{name}")


@contextmanager
def _release_0_9(observe: Observer, is_v1: bool) -> Iterator[tuple[StandIn, ...]]:
    """The CUDA path: the CPU path would hand routing, too, to another library."""

    def products(hidden_states: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, **_settings: Any) -> Any:
        observe((topk_weights, topk_ids))
        return routed_experts(hidden_states, w1, w2, topk_weights, topk_ids, SiluAndMul().forward_native)

    kernels, layer = _module("fused_moe"), _module("layer")
    method = layer.UnquantizedFusedMoEMethod
    one_group = partial(kernels.fused_moe, use_grouped_topk=True, num_expert_group=1, topk_group=1)
    with (
        patch.object(kernels, "fused_experts", products),
        patch.multiple(layer, fused_experts=products, grouped_topk=kernels.grouped_topk),
        patch.multiple(method, forward_native=method.forward_cuda, process_weights_after_loading=lambda *_: None),
        patch("vllm.model_executor.models.deepseek.fused_moe", one_group),
    ):
        yield (EXPERT_PRODUCTS, _V1_ROUTER) if is_v1 else (EXPERT_PRODUCTS,)


@contextmanager
def _release_0_35(observe: Observer) -> Iterator[tuple[StandIn, ...]]:
    def products(_method: Any, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_shared: Any) -> Any:
        observe((topk_weights, topk_ids))

        def activation(gate_up: torch.Tensor) -> torch.Tensor:
            inner = torch.empty_like(gate_up.chunk(2, -1)[0], memory_format=torch.contiguous_format)
            _module("utils").swiglu_limit_func(inner.flatten(0, 1), gate_up.flatten(0, 1), layer.swiglu_limit or 0.0)
            return inner

        return routed_experts(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, activation)

    methods = _module("unquantized_fused_moe_method")
    no_kernel = (methods.UnquantizedMoeBackend.OOT, None)
    with (
        patch.object(methods, "select_unquantized_moe_backend", return_value=no_kernel),
        patch.multiple(methods.UnquantizedFusedMoEMethod, apply=products, is_monolithic=False),
    ):
        yield (EXPERT_PRODUCTS,)


@contextmanager
def running_experts(observe: Observer, is_v1: bool = False) -> Iterator[tuple[StandIn, ...]]:
    """Build and call the model inside this. Yields the stand-ins that it takes."""
    if RELEASE == (0, 15):  # It has experts in torch.
        with observing(_module("cpu_fused_moe"), "select_experts", observe):
            yield ()
    else:
        with _release_0_9(observe, is_v1) if RELEASE == (0, 9) else _release_0_35(observe) as stand_ins:
            yield stand_ins


def watch_routing(recorder: Recorder, prefix: str, experts: Any, routings: list[Routing]) -> None:
    """Records the latest of `routings` whenever the module `experts` returns."""
    recorder.output(prefix + "router.weights", experts, lambda _: routings[-1][0])
    recorder.output(prefix + "router.ids", experts, lambda _: routings[-1][1])
