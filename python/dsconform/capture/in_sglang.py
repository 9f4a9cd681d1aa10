"""A capture in SGLang's engine: its own scheduler batches the sequences and chunks their prefill."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sglang
import torch

from dsconform.capture import sglang_stages
from dsconform.capture.audit import audit
from dsconform.capture.dump import Dump
from dsconform.capture.plan import CaptureError, Plan
from dsconform.capture.settings import engine_arguments, refuse_parallelism
from dsconform.capture.teacher import Teacher

_CACHE_DTYPES = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "fp8_per_tensor",
    torch.float8_e4m3fnuz: "fp8_per_tensor",
    torch.float8_e5m2: "fp8_e5m2",
}
"""A trace's `cache_dtype` for each dtype of a KV pool that has no scales of its own."""


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """`options` go to `Engine`."""
    refuse_parallelism(options, ("pp_size", "dp_size", "attn_dp_size", "attn_cp_size"))
    hook = {
        "name": "dsconform",
        "target_modules": ["model", "logits_processor"],
        "hook_factory": f"{__name__}:start_capture",
        "config": {"plan": plan.to_json(), "folder": str(folder)},
    }
    defaults = {"chunked_prefill_size": plan.chunk, "skip_tokenizer_init": True}
    fixed = {
        "tp_size": ranks,
        "forward_hooks": [hook],
        "disable_cuda_graph": True,
        "disable_radix_cache": True,
        "disable_overlap_schedule": True,
    }
    try:
        engine = sglang.Engine(model_path=model, **engine_arguments(defaults, options, fixed))
    except AssertionError as error:
        if "divisible by page_size" not in str(error):
            raise
        raise CaptureError("SGLang takes only whole pages as a chunk; try --chunk 128") from error
    try:
        engine.generate(input_ids=[0], sampling_params={"max_new_tokens": 1})
        sampling = {"temperature": 0, "max_new_tokens": plan.decode_steps + 1, "ignore_eos": True}
        for indices in plan.rounds():
            engine.generate(input_ids=[plan.prompt(index) for index in indices], sampling_params=sampling)
    finally:
        engine.shutdown()
    audit(folder, plan)


def start_capture(config: dict[str, str]) -> Callable[[Any, Any, Any], None]:
    """SGLang calls this in each worker, and hooks the result to the model's body and to its head."""
    return _Hook(Plan.from_json(config["plan"]), Path(config["folder"]))


class _Hook:
    """SGLang shows the model only once it has run, so the first forward call serves to add the other hooks."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._dump: Dump | None = None
        self._teacher: Teacher | None = None

    def __call__(self, module: Any, _args: Any, result: Any) -> None:
        if self._dump is None:
            self._start(module)
        elif self._teacher and self._teacher.last_rows and hasattr(result, "next_token_logits"):
            self._dump.add("logits", result.next_token_logits)
            self._dump.end_step()

    def _start(self, body: Any) -> None:
        context = sys.modules.get("sglang.srt.model_executor.forward_context")  # Older releases have none.
        metadata = {
            "engine": "sglang",
            "engine_version": sglang.__version__,
            "dtype": str(body.norm.weight.dtype),
        }
        if context is not None:
            metadata["cache_dtype"] = _cache_dtype(context.get_token_to_kv_pool())
        rank = torch.distributed.get_rank()
        self._dump = Dump(self._folder, rank, torch.distributed.get_world_size(), self._plan, metadata)
        self._teacher = teacher = Teacher(self._plan, self._dump)
        body.register_forward_pre_hook(lambda _body, args: (teacher.force(args[0], args[1]), *args[1:]))
        sglang_stages.watch(self._dump, body, teacher, context)


def _cache_dtype(pool: Any) -> str:
    """The pool knows best: for V3.2, SGLang picks FP8 by itself on some GPUs, and its layout by backend."""
    if getattr(pool, "dsa_kv_cache_store_fp8", False):
        return "fp8"
    if pool.dtype not in _CACHE_DTYPES:
        raise CaptureError(f"a trace cannot declare SGLang's KV cache of {pool.dtype}")
    return _CACHE_DTYPES[pool.dtype]
