"""A capture in SGLang's engine: its own scheduler batches the sequences and chunks their prefill."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import sglang
import torch

from dsconform.capture.dump import Dump
from dsconform.capture.plan import CaptureError, Plan
from dsconform.capture.teacher import Teacher


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """`options` go to `Engine`."""
    hook = {
        "name": "dsconform",
        "target_modules": ["model", "logits_processor"],
        "hook_factory": f"{__name__}:start_capture",
        "config": {"plan": plan.to_json(), "folder": str(folder)},
    }
    defaults = {"tp_size": ranks, "chunked_prefill_size": plan.chunk, "skip_tokenizer_init": True}
    required = {"disable_cuda_graph": True, "disable_radix_cache": True, "disable_overlap_schedule": True}
    engine = sglang.Engine(model_path=model, **(defaults | options | required), forward_hooks=[hook])
    try:
        engine.generate(input_ids=[0], sampling_params={"max_new_tokens": 1})
        sampling = {"temperature": 0, "max_new_tokens": plan.decode_steps + 1, "ignore_eos": True}
        engine.generate(
            input_ids=[plan.prompt(index) for index in range(len(plan.sequences))], sampling_params=sampling
        )
    finally:
        engine.shutdown()


def start_capture(config: dict[str, str]) -> Callable[[Any, Any, Any], None]:
    """SGLang calls this in each worker, and hooks the result to the model's body and to its head."""
    return _Hook(config["plan"], Path(config["folder"]))


class _Hook:
    """SGLang shows the model only once it has run, so the first forward call serves to add the other hooks."""

    def __init__(self, plan: str, folder: Path) -> None:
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
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._dump = Dump(self._folder, rank, ranks, "sglang", sglang.__version__, body.norm.weight.dtype)
        self._dump.write_map({"layers.{layer}.attn_out": 'ranks = "summed"'})
        self._teacher = teacher = Teacher(self._plan, self._dump)
        body.register_forward_pre_hook(lambda _body, args: (teacher.force(args[0], args[1]), *args[1:]))
        _watch(self._dump, body)


def _watch(dump: Dump, body: Any) -> None:
    if not all(hasattr(layer, "input_layernorm") and hasattr(layer.self_attn, "o_proj") for layer in body.layers):
        raise CaptureError(f"the stages of SGLang's {type(body).__name__} are not known")
    dump.output("embed", body.embed_tokens)
    dump.output("final_norm", body.norm)
    next_norms = [*(layer.input_layernorm for layer in body.layers[1:]), body.norm]
    for index, (layer, next_norm) in enumerate(zip(body.layers, next_norms, strict=True)):
        prefix = f"layers.{index}."
        dump.output(prefix + "attn_in", layer.input_layernorm)
        dump.heads(prefix, layer.self_attn)
        dump.output(prefix + "attn_out", layer.self_attn.o_proj)
        dump.output(prefix + "ffn_in", layer.post_attention_layernorm)
        # The sum over the ranks and with the residual is left to the next norm, which gives it as well.
        dump.output(prefix + "out", next_norm, lambda result: result[1] if isinstance(result, tuple) else None)
        if hasattr(layer.mlp, "topk"):
            count = layer.mlp.config.num_experts_per_tok
            dump.output(prefix + "router.ids", layer.mlp.topk, partial(_chosen, count))


def _chosen(count: int, result: Any) -> Any:
    """A shared expert may follow the routed ones. Some backends choose inside their kernel, and show nothing."""
    return result.topk_ids[:, :count] if hasattr(result, "topk_ids") else None
