"""Where vLLM's V4 shows each stage. Its norms and hyper-connections are fused, so only the sublayers can be hooked."""

from collections.abc import Callable
from typing import Any

import torch

from dsconform.capture.dump import Dump, hidden_states
from dsconform.capture.teacher import Teacher
from dsconform.capture.vllm_stages import all_gather, buffered_keys, watch_router

Rows = Callable[[torch.Tensor], torch.Tensor]


def watch(dump: Dump, body: Any, config: Any, teacher: Teacher) -> None:
    """Hooks every stage before the final norm, and writes the name map."""
    # With sequence parallelism a rank holds a padded share of the rows, and attention leaves its sum to the layer.
    is_sharded = getattr(body, "use_sequence_parallel", False)

    def whole(rows: torch.Tensor) -> torch.Tensor:
        return all_gather(rows.contiguous())[: len(teacher.positions)] if is_sharded else rows

    dump.write_map({"layers.{layer}.attn_out": 'ranks = "summed"'} if is_sharded else {})
    # Some platforms have copied the embedding into each stream by now.
    dump.input("embed", body.layers[0], lambda args, _: whole(args[0] if args[0].ndim == 2 else args[0][:, 0]))
    for index, layer in enumerate(body.layers):
        prefix = f"layers.{index}."
        _watch_layer(dump, prefix, layer, whole)
        if getattr(layer.attn, "indexer", None) is not None:
            _watch_indexer(dump, prefix, layer.attn, config, teacher)
        if getattr(layer.ffn, "use_native_mega_moe", False) or getattr(layer.ffn, "use_mega_moe", False):
            _watch_mega_moe(dump, prefix, layer.ffn.experts, config, whole)
        elif not is_sharded:
            watch_router(dump, prefix, layer.ffn, config)


def _watch_layer(dump: Dump, prefix: str, layer: Any, whole: Rows) -> None:
    dump.input(prefix + "attn_in", layer.attn, hidden_states)
    dump.output(prefix + "attn_out", layer.attn)
    dump.input(prefix + "ffn_in", layer.ffn, lambda args, _: whole(args[0]))
    dump.output(prefix + "ffn_out", layer.ffn, whole)
    dump.output(prefix + "out", layer, lambda result: whole(_streams(*result)))

    def pending(_layer: Any, _args: Any, result: tuple[Any, ...]) -> None:
        _, mid, post, comb = result
        if mid is not None:
            for stage, value in {"mid": mid, "ffn_hc.post": post.flatten(1), "ffn_hc.comb": comb}.items():
                dump.add(prefix + stage, whole(value))

    layer.register_forward_hook(pending)


def _streams(x: torch.Tensor, mid: torch.Tensor | None, post: Any, comb: Any) -> torch.Tensor:
    """A fused layer leaves its last post step to the next one's first kernel, so the step is repeated here."""
    if mid is None:
        return x
    # Products and sums, since a matmul could run in TF32.
    mixed = sum(comb[:, stream, :, None] * mid[:, stream, None].float() for stream in range(mid.shape[1]))
    streams: torch.Tensor = mixed + post.flatten(1)[..., None] * x[:, None].float()
    return streams.to(mid.dtype)


def _watch_indexer(dump: Dump, prefix: str, attention: Any, config: Any, teacher: Teacher) -> None:
    """V4 fills the buffer in a short prefill too. Under decode context parallelism a rank has only some keys."""
    if getattr(config.parallel_config, "decode_context_parallel_size", 1) == 1:
        dump.output(prefix + "indexer.ids", attention, lambda _: buffered_keys(attention.indexer, teacher))


def _watch_mega_moe(dump: Dump, prefix: str, experts: Any, config: Any, whole: Rows) -> None:
    """These experts have no router of their own, and get the ids as their third argument."""
    if not getattr(config.parallel_config, "enable_eplb", False):
        count = config.model_config.hf_text_config.num_experts_per_tok
        dump.input(prefix + "router.ids", experts, lambda args, _: whole(args[2][:, :count]), optional=True)
