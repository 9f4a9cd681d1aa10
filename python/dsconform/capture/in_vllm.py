"""A capture in vLLM's engine: its own scheduler batches the sequences and chunks their prefill."""

import inspect
import os
from pathlib import Path
from typing import Any

import vllm

from dsconform.capture import vllm_stages, vllm_v4_stages
from dsconform.capture.audit import audit
from dsconform.capture.dump import Dump, first
from dsconform.capture.plan import CaptureError, Plan
from dsconform.capture.settings import engine_arguments, refuse_parallelism
from dsconform.capture.teacher import Teacher

_CACHE_DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "fp8": "fp8_per_tensor",
    "fp8_e4m3": "fp8_per_tensor",
    "fp8_ds_mla": "fp8",
    "fp8_e5m2": "fp8_e5m2",
    "nvfp4_ds_mla": "nvfp4",
    "mxfp4_mla": "mxfp4",
}
"""A trace's `cache_dtype` for each of vLLM's that `validate` can model."""


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """`options` go to `LLM`."""
    refuse_parallelism(options, ("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size"))
    defaults = {
        "max_model_len": max(map(len, plan.sequences)) + 2,
        "max_num_seqs": len(plan.sequences),
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": plan.chunk,
        "skip_tokenizer_init": True,
    }
    fixed = {
        "tensor_parallel_size": ranks,
        "worker_extension_cls": f"{__name__}.Worker",
        # A CUDA graph would skip the hooks, and a cached prefix would leave tokens out of the trace.
        "enforce_eager": True,
        "enable_prefix_caching": False,
    }
    # In a process of its own, the scheduler would start on the first prompt before the second has arrived.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    engine = vllm.LLM(model, **engine_arguments(defaults, options, fixed))
    engine.collective_rpc("start_capture", args=(plan.to_json(), str(folder)))
    sampling = vllm.SamplingParams(temperature=0, max_tokens=plan.decode_steps + 1, ignore_eos=True, detokenize=False)
    for indices in plan.rounds():
        engine.generate([{"prompt_token_ids": plan.prompt(index)} for index in indices], sampling, use_tqdm=False)
    audit(folder, plan)


class Worker:
    """vLLM mixes this into the class of its workers."""

    model_runner: Any
    vllm_config: Any

    def start_capture(self, plan_json: str, folder: str) -> None:
        """Hooks this rank's model."""
        from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

        network = self.model_runner.model
        plan = Plan.from_json(plan_json)
        metadata = {
            "engine": "vllm-dsa" if vllm_stages.is_dsa_model(network.model) else "vllm",
            "engine_version": vllm.__version__,
            "dtype": str(self.vllm_config.model_config.dtype),
            "cache_dtype": _cache_dtype(network, self.vllm_config.cache_config.cache_dtype),
        }
        rank = get_tensor_model_parallel_rank()
        dump = Dump(Path(folder), rank, get_tensor_model_parallel_world_size(), plan, metadata)
        teacher = Teacher(plan, dump)
        # V4.1's layers have the same class name as V4's, but not the same stages.
        is_v4 = self.vllm_config.model_config.hf_text_config.model_type == "deepseek_v4"
        (vllm_v4_stages if is_v4 else vllm_stages).watch(dump, network.model, self.vllm_config, teacher)
        _teach(dump, network, teacher)


def _cache_dtype(network: Any, configured: str) -> str:
    """The attention layers know best: a backend may replace the configured format, even `auto`, with its own."""
    used = {getattr(module, "kv_cache_dtype", None) for module in network.modules()} - {None} or {configured}
    if len(used) > 1 or not used <= _CACHE_DTYPES.keys():
        raise CaptureError(f"a trace cannot declare vLLM's KV cache of {' and '.join(sorted(map(str, used)))}")
    return _CACHE_DTYPES[str(used.pop())]


def _teach(dump: Dump, network: Any, teacher: Teacher) -> None:
    def before(_network: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, keywords | {"input_ids": teacher.force(keywords["input_ids"], keywords["positions"])}

    def after(_network: Any, _args: Any, hidden: Any) -> None:
        dump.add("final_norm", first(hidden))
        # The sampler may change the engine's own logits in place, so its head is run once more.
        no_sampler = [None] * (len(inspect.signature(network.compute_logits).parameters) - 1)
        dump.add("logits", network.compute_logits(first(hidden)[teacher.last_rows], *no_sampler))
        dump.end_step()

    network.register_forward_pre_hook(before, with_kwargs=True)
    network.register_forward_hook(after)
