"""Where vLLM's models up to V3.2 show each stage.

Norms and the embedding are often fused into other kernels, and their modules then never run. So a stage is taken where
the next block receives it.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from dsconform.capture.dump import Dump, first, hidden_states
from dsconform.capture.plan import CaptureError
from dsconform.capture.selections import dense_prefill
from dsconform.capture.teacher import Teacher

_DSA_MAP = {
    "layers.{layer}.attn_out": 'ranks = "summed"',
    "layers.{layer}.ffn_out": 'ranks = "summed"',
    "layers.{layer}.out": 'name = "layers.{layer}.ffn_out", ranks = "summed", residual = "layers.{layer}.residual"',
}


def is_dsa_model(body: Any) -> bool:
    """Whether this is the model that serves V3.2 and GLM-5 on a GPU. Other platforms serve them with V2's."""
    return any(kind.__name__ == "DeepseekV32DecoderLayer" for kind in type(body.layers[0]).__mro__)


def watch(dump: Dump, body: Any, config: Any, teacher: Teacher) -> None:
    """Hooks every stage before the final norm, and writes the name map."""
    if unknown := [layer for layer in body.layers if not hasattr(layer, "input_layernorm")]:
        raise CaptureError(f"the stages of vLLM's {type(unknown[0]).__name__} are not known")

    def whole_input(args: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Tensor:
        return _all_rows(hidden_states(args, keywords), teacher)

    dump.write_map(_DSA_MAP if is_dsa_model(body) else _float16_map(body, config.model_config))
    dump.input("embed", body.layers[0], whole_input)
    for index, layer in enumerate(body.layers):
        prefix = f"layers.{index}."
        dump.input(prefix + "attn_in", layer.self_attn, whole_input)
        dump.heads(prefix, layer.self_attn)
        dump.input(prefix + "ffn_in", layer.mlp)
        if is_dsa_model(body):
            _watch_partial_sums(dump, prefix, layer, teacher)
        else:
            _watch_reduced_outputs(dump, prefix, layer)
        watch_router(dump, prefix, layer.mlp, config)
        indexer = getattr(layer.self_attn, "indexer", None)
        # Under decode context parallelism a rank holds only some of the keys.
        if indexer is not None and getattr(config.parallel_config, "decode_context_parallel_size", 1) == 1:
            dump.output(prefix + "indexer.ids", layer.self_attn, partial(_selected_keys, indexer, teacher))


def _float16_map(body: Any, model_config: Any) -> dict[str, str]:
    """In float16, V2's layers hold the residual stream divided by the routed scale, unless their attention is V1's."""
    if model_config.dtype != torch.float16 or getattr(body.layers[0], "use_mha", False):
        return {}
    scale = float(getattr(model_config.hf_text_config, "routed_scaling_factor", 1.0))
    return {f"layers.{{layer}}.{stage}": f"scale = {scale}" for stage in ("attn_out", "ffn_out", "out")}


def _watch_reduced_outputs(dump: Dump, prefix: str, layer: Any) -> None:
    """The sublayers' outputs are taken as they reach the residual, which is after the float16 scaling."""
    dump.input(prefix + "attn_out", layer.post_attention_layernorm)
    dump.output(prefix + "ffn_out", layer)
    dump.output(prefix + "out", layer, lambda result: result[0].float() + result[1].float())


def _watch_partial_sums(dump: Dump, prefix: str, layer: Any, teacher: Teacher) -> None:
    """Each sublayer leaves its all-reduce to the next norm, so the name map has the importer add up the ranks."""
    # On ROCm, some MoE backends reduce by themselves, and all ranks but one then discard the result.
    is_discarded = getattr(layer, "zero_mlp_output", False)
    dump.output(prefix + "attn_out", layer.self_attn)
    dump.output(prefix + "ffn_out", layer.mlp, torch.zeros_like if is_discarded else first)
    dump.output(prefix + "residual", layer, lambda result: _all_rows(result[1], teacher))


def _all_rows(rows: torch.Tensor, teacher: Teacher) -> torch.Tensor:
    """In a step of many tokens, each rank holds only an equal, padded share of the residual stream's rows."""
    tokens = len(teacher.positions)
    return all_gather(rows)[:tokens] if len(rows) < tokens else rows


def all_gather(rows: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks, in their order."""
    return import_module("vllm.distributed").tensor_model_parallel_all_gather(rows, 0)


def watch_router(dump: Dump, prefix: str, mlp: Any, config: Any) -> None:
    """The ids, where this release and backend let them be seen. The load balancer would give ids of its replicas."""
    router = getattr(getattr(mlp, "experts", None), "router", None)
    if router is not None and not getattr(config.parallel_config, "enable_eplb", False):
        select = router.select_experts
        count = config.model_config.hf_text_config.num_experts_per_tok

        def selected(*args: Any, **keywords: Any) -> Any:
            result = select(*args, **keywords)
            dump.add(prefix + "router.ids", result[1][:, :count])  # Fused shared experts follow the routed ones.
            return result

        router.select_experts = selected
    elif hasattr(mlp, "gate"):
        dump.output(prefix + "router.logits", mlp.gate, optional=True)


def _selected_keys(indexer: Any, teacher: Teacher, _result: Any) -> torch.Tensor:
    # A dense prefill leaves the buffer at -1, or as an earlier step left it.
    every_key = dense_prefill(teacher, indexer.topk_indices_buffer.shape[1])
    return buffered_keys(indexer, teacher) if every_key is None else every_key


def buffered_keys(indexer: Any, teacher: Teacher) -> torch.Tensor:
    """What the indexer has selected for each token of the latest batch."""
    buffer, tokens = indexer.topk_indices_buffer, len(teacher.positions)
    own_tokens = _own_tokens(indexer)
    if own_tokens is None:
        return buffer[:tokens].int()
    own = buffer.new_full((tokens, buffer.shape[1]), -1)
    own[own_tokens.long()] = buffer[: len(own_tokens)]
    by_rank = all_gather(own).unflatten(0, (-1, tokens))
    owners = (by_rank >= 0).any(-1).int().argmax(0)
    return by_rank[owners, torch.arange(tokens, device=owners.device)].int()


def _own_tokens(indexer: Any) -> torch.Tensor | None:
    """The token of each row of the buffer, in a prefill so long that each rank selects for only some (ShardQ)."""
    if not getattr(getattr(indexer, "k_cache", None), "use_shardq", False):
        return None
    metadata = import_module("vllm.forward_context").get_forward_context().attn_metadata[indexer.k_cache.prefix]
    return getattr(metadata.prefill, "shardq_gather_indices", None)
