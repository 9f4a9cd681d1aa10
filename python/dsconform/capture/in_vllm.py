"""A capture in vLLM's engine: its own scheduler batches the sequences and chunks their prefill."""

import inspect
from pathlib import Path
from typing import Any

import torch
import vllm

from dsconform.capture.dump import Dump, first
from dsconform.capture.plan import CaptureError, Plan
from dsconform.capture.teacher import Teacher


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """`options` go to `LLM`."""
    defaults = {
        "tensor_parallel_size": ranks,
        "max_model_len": max(map(len, plan.sequences)) + 2,
        "max_num_seqs": len(plan.sequences),
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": plan.chunk,
        "skip_tokenizer_init": True,
        "worker_extension_cls": f"{__name__}.Worker",
    }
    # A CUDA graph would skip the hooks, and a cached prefix would leave tokens out of the trace.
    engine = vllm.LLM(model, **(defaults | options | {"enforce_eager": True, "enable_prefix_caching": False}))
    engine.collective_rpc("start_capture", args=(plan.to_json(), str(folder)))
    sampling = vllm.SamplingParams(temperature=0, max_tokens=plan.decode_steps + 1, ignore_eos=True, detokenize=False)
    prompts = [{"prompt_token_ids": plan.prompt(index)} for index in range(len(plan.sequences))]
    engine.generate(prompts, sampling, use_tqdm=False)


class Worker:
    """vLLM mixes this into the class of its workers."""

    model_runner: Any
    vllm_config: Any

    def start_capture(self, plan: str, folder: str) -> None:
        """Hooks this rank's model."""
        from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

        network, config = self.model_runner.model, self.vllm_config
        if config.parallel_config.pipeline_parallel_size > 1:
            raise CaptureError("pipeline parallelism cannot be captured")
        rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        dump = Dump(Path(folder), rank, ranks, "vllm", vllm.__version__, config.model_config.dtype)
        dump.declare("cache_dtype", config.cache_config.cache_dtype)
        # In float16 it holds the stream divided by this.
        is_scaled = config.model_config.dtype == torch.float16
        scale = float(getattr(config.model_config.hf_text_config, "routed_scaling_factor", 1.0)) if is_scaled else 1.0
        scaled = {f"layers.{{layer}}.{stage}": f"scale = {scale}" for stage in ("attn_out", "ffn_out", "out")}
        dump.write_map(scaled if scale != 1.0 else {})
        _watch(dump, network.model)
        _teach(dump, network, Teacher(plan, dump))


def _teach(dump: Dump, network: Any, teacher: Teacher) -> None:
    def before(_network: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, keywords | {"input_ids": teacher.force(keywords["input_ids"], keywords["positions"])}

    def after(_network: Any, _args: Any, hidden: Any) -> None:
        # The sampler may change the engine's own logits in place, so its head is run once more.
        no_sampler = [None] * (len(inspect.signature(network.compute_logits).parameters) - 1)
        dump.add("logits", network.compute_logits(first(hidden)[teacher.last_rows], *no_sampler))
        dump.end_step()

    network.register_forward_pre_hook(before, with_kwargs=True)
    network.register_forward_hook(after)


def _watch(dump: Dump, body: Any) -> None:
    dump.output("embed", body.embed_tokens)
    dump.output("final_norm", body.norm)
    for index, layer in enumerate(body.layers):
        if not hasattr(layer, "input_layernorm"):
            raise CaptureError(f"the stages of vLLM's {type(layer).__name__} are not known")
        prefix = f"layers.{index}."
        dump.output(prefix + "attn_in", layer.input_layernorm)
        dump.heads(prefix, layer.self_attn)
        # The sublayers' outputs are taken as they reach the residual, which is after the float16 scaling.
        dump.input(prefix + "attn_out", layer.post_attention_layernorm)
        dump.output(prefix + "ffn_in", layer.post_attention_layernorm)
        dump.output(prefix + "ffn_out", layer)
        dump.output(prefix + "out", layer, lambda result: result[0].float() + result[1].float())
        _watch_choices(dump, prefix, layer)


def _watch_choices(dump: Dump, prefix: str, layer: Any) -> None:
    """The router's and the indexer's ids, where this release and backend let them be seen."""
    router = getattr(getattr(layer.mlp, "experts", None), "router", None)
    if router is not None:
        select = router.select_experts

        def selected(*args: Any, **keywords: Any) -> Any:
            result = select(*args, **keywords)
            dump.add(prefix + "router.ids", result[1])
            return result

        router.select_experts = selected
    elif hasattr(layer.mlp, "gate"):
        dump.output(prefix + "router.logits", layer.mlp.gate)
    if (indexer := getattr(layer.self_attn, "indexer", None)) is not None:
        dump.output(prefix + "indexer.ids", layer.self_attn, lambda out: indexer.topk_indices_buffer[: len(first(out))])
