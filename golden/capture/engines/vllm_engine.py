"""vLLM's whole engine on its compiled CPU backend, unmodified: its scheduler, paged cache and kernels."""

import os
from collections.abc import Callable
from typing import Any

import torch

os.environ |= {"VLLM_USE_V1": "0", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_MOE_PREPACK": "0"}

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from engines import Job
from engines.vllm_config import config_class_for
from engines.vllm_stages import RESIDUAL_CONVERSION, watch_layer
from recording import Recorder, first
from traces import Trace

_MLA_KERNEL_LATENT = 512
_ALL_LOGITS = "The engine keeps the logits of a step's last token only, so its head was run again on every final_norm."


def capture(job: Job) -> Trace:
    """Serves one request, whose output is forced to be the model's last tokens."""
    os.environ["VLLM_MLA_DISABLE"] = str(int(job.model.config.get("kv_lora_rank") != _MLA_KERNEL_LATENT))
    with config_class_for(job.checkpoint):
        engine = LLM(
            str(job.checkpoint.write()),
            dtype=job.dtype,
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=16,
            max_model_len=64,
            use_tqdm_on_load=False,
        )
    network = engine.llm_engine.model_executor.driver_worker.model_runner.model
    recorder = Recorder()
    calls = _watch(recorder, network.model)

    tokens, prefill = job.model.input_ids().tolist(), job.model.step_ends()[0]
    sampling = SamplingParams(
        temperature=0,
        max_tokens=job.model.decode_steps + 1,
        ignore_eos=True,
        detokenize=False,
        logits_processors=[_forcing([*tokens[prefill:], 0])],
    )
    engine.generate({"prompt_token_ids": tokens[:prefill]}, sampling, use_tqdm=False)

    seen_tokens, seen_positions = (torch.cat(column).tolist() for column in zip(*calls, strict=True))
    if (seen_tokens, seen_positions) != (tokens, list(job.model.positions)):
        raise RuntimeError(f"the engine ran tokens {seen_tokens} at positions {seen_positions}")
    stages = recorder.stages()
    stages["logits"] = network.compute_logits(stages["final_norm"], None).contiguous()
    stages["step"] = torch.cat([torch.full(ids.shape, step) for step, (ids, _) in enumerate(calls)])
    cleanup_dist_env_and_memory()
    mode = "on" if engine.llm_engine.model_config.use_mla else "off"
    return Trace(stages, conversions=(RESIDUAL_CONVERSION, _ALL_LOGITS), adaptations=[f"vLLM's MLA backend is {mode}."])


def _watch(recorder: Recorder, body: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Adds the hooks, and returns a list that receives the tokens and positions of each forward call."""
    recorder.output("embed", body.embed_tokens)
    recorder.output("final_norm", body.norm, first)
    for index, layer in enumerate(body.layers):
        watch_layer(recorder, f"layers.{index}.", layer)
    calls: list[tuple[torch.Tensor, torch.Tensor]] = []
    forward = body.forward  # vLLM calls this directly, so a hook on `body` would not run.

    def called(tokens: torch.Tensor, positions: torch.Tensor, *rest: Any) -> Any:
        calls.append((tokens.clone(), positions.clone()))
        return forward(tokens, positions, *rest)

    body.forward = called
    return calls


def _forcing(output: list[int]) -> Callable[[tuple[int, ...], torch.Tensor], torch.Tensor]:
    """A logits processor that leaves only the next token of `output`."""
    return lambda so_far, logits: logits.masked_fill(torch.arange(len(logits)) != output[len(so_far)], -torch.inf)
