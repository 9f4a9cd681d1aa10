"""A capture in transformers. Each sequence has a KV cache of its own, and they take turns."""

import inspect
import os
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers

from dsconform.capture import drafts
from dsconform.capture.dump import Dump, chosen_experts
from dsconform.capture.plan import Plan


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """Loads the model and traces it. With several `ranks`, this is one process of those that torchrun starts."""
    network = load(model, ranks, options)
    drafter = drafts.load(network, plan.draft_steps) if plan.draft_steps else None
    trace(network, plan, folder)
    if drafter is not None:
        drafts.write_trace(drafter, folder)


def load(model: str, ranks: int, options: dict[str, Any]) -> Any:
    """`options` go to `from_pretrained`."""
    placement: dict[str, Any] = {"device_map": "auto"} if torch.cuda.is_available() else {}
    if ranks > 1:
        placement = {"distributed_config": import_module("transformers.distributed").DistributedConfig(tp_size=ranks)}
    return transformers.AutoModelForCausalLM.from_pretrained(model, **({"dtype": "auto"} | placement | options)).eval()


def trace(network: Any, plan: Plan, folder: Path) -> None:
    """Traces a model that is loaded already, into `folder`, which must exist."""
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    metadata = {"engine": "transformers", "engine_version": transformers.__version__, "dtype": str(network.dtype)}
    dump = Dump(folder, rank, ranks, plan, metadata)
    dump.write_map({})
    _watch(dump, network)
    cache_key = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    caches: list[Any] = [None] * len(plan.sequences)
    for index, positions in plan.turns():
        ids = torch.tensor([plan.sequences[index][positions.start : positions.stop]], device=network.device)
        with torch.no_grad():
            output = network(input_ids=ids, use_cache=True, **{cache_key: caches[index]})
        caches[index] = getattr(output, cache_key)
        dump.tokens(plan, index, positions)
        dump.add("logits", output.logits[:, -1:])
        dump.end_step()
    dump.unhook()


def _watch(dump: Dump, network: Any) -> None:
    dump.output("embed", network.model.embed_tokens)
    dump.output("final_norm", network.model.norm)
    for index, layer in enumerate(network.model.layers):
        prefix = f"layers.{index}."
        dump.output(prefix + "attn_in", layer.input_layernorm)
        dump.heads(prefix, layer.self_attn)
        dump.output(prefix + "attn_out", layer.self_attn)
        dump.output(prefix + "ffn_in", layer.post_attention_layernorm)
        dump.output(prefix + "ffn_out", layer.mlp)
        dump.output(prefix + "out", layer)
        if hasattr(layer.mlp, "gate"):
            dump.output(prefix + "router.ids", layer.mlp.gate, chosen_experts, optional=True)
        for name, module in layer.named_modules():
            if name.endswith(".indexer"):
                dump.output(prefix + "indexer.ids", module, partial(_padded, network.config.index_topk), optional=True)


def _padded(width: int, ids: torch.Tensor) -> torch.Tensor:
    """An indexer gives fewer ids while there are fewer keys."""
    return torch.nn.functional.pad(ids.int(), (0, width - ids.shape[-1]), value=-1)
