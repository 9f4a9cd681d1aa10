"""Where SGLang's models show each stage.

On several GPUs, one kernel does the all-reduce, the residual add and the norm, and the norm's module never runs. So a
stage is taken where the next block receives it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dsconform.capture.dump import Dump, hidden_states
from dsconform.capture.plan import CaptureError
from dsconform.capture.selections import dense_prefill, from_columns, from_slots
from dsconform.capture.teacher import Teacher


def watch(dump: Dump, body: Any, teacher: Teacher, context: Any) -> None:
    """Hooks every stage but the logits, and writes the name map. `context` is SGLang's `forward_context`, or `None`."""
    if not all(hasattr(layer, "input_layernorm") and hasattr(layer.self_attn, "o_proj") for layer in body.layers):
        raise CaptureError(f"the stages of SGLang's {type(body).__name__} are not known")
    dump.write_map({"layers.{layer}.attn_out": 'ranks = "summed"'})
    dump.output("embed", body.embed_tokens)
    dump.output("final_norm", body.norm)
    next_norms = [*(layer.input_layernorm for layer in body.layers[1:]), body.norm]
    for index, (layer, next_norm) in enumerate(zip(body.layers, next_norms, strict=True)):
        prefix = f"layers.{index}."
        # A norm that is fused with a quantiser hands on a tuple, which is not recorded.
        dump.input(prefix + "attn_in", layer.self_attn, hidden_states, optional=True)
        dump.heads(prefix, layer.self_attn)
        dump.output(prefix + "attn_out", layer.self_attn.o_proj)
        dump.input(prefix + "ffn_in", layer.mlp, optional=True)
        # A layer's output exists only once the next norm has added up the ranks and the residual.
        dump.output(prefix + "out", next_norm, lambda result: result[1] if isinstance(result, tuple) else None)
        if index + 1 < len(body.layers):
            dump.input(prefix + "out", body.layers[index + 1].self_attn, _residual)
        if hasattr(layer.mlp, "topk"):
            count = layer.mlp.config.num_experts_per_tok
            dump.output(prefix + "router.ids", layer.mlp.topk, partial(_chosen, count), optional=True)
        if context is not None and getattr(layer.self_attn, "indexer", None) is not None:
            _watch_indexer(dump, prefix + "indexer.ids", layer.self_attn, teacher, context.get_attn_backend)


def _residual(_args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """From V2 on, the batch carries the residual stream, whichever kernel wrote it."""
    stream = getattr(keywords.get("forward_batch"), "residual_stream", None)
    return None if stream is None else stream.residual


def _chosen(count: int, result: Any) -> Any:
    """A shared expert may follow the routed ones. Some backends choose inside their kernel, and show nothing."""
    return result.topk_ids[:, :count] if hasattr(result, "topk_ids") else None


def _watch_indexer(dump: Dump, stage: str, attention: Any, teacher: Teacher, backend: Callable[[], Any]) -> None:
    def record(_indexer: Any, _args: Any, keywords: dict[str, Any], ids: torch.Tensor | None) -> None:
        if ids is not None:
            metadata = backend().get_indexer_metadata(keywords["layer_id"], keywords["forward_batch"])
            dump.add(stage, _positions(ids[: len(teacher.positions)], metadata, teacher))

    # A dense prefill selects nothing. If the indexer does give ids, they replace these.
    dump.input(stage, attention, lambda *_: dense_prefill(teacher, attention.indexer.index_topk), optional=True)
    attention.indexer.register_forward_hook(record, with_kwargs=True)


def _positions(ids: torch.Tensor, metadata: Any, teacher: Teacher) -> torch.Tensor:
    """The fused top-k kernels give what the attention kernel reads: KV slots, or columns of the batch's keys."""
    if metadata.force_unfused_topk:
        return ids.int()
    if metadata.topk_transform_method.name == "RAGGED":
        return from_columns(ids, metadata.attn_metadata.topk_indices_offset)
    return from_slots(ids, metadata.get_page_table_1(), teacher)
