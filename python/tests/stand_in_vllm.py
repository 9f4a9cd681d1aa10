"""vLLM 0.36 with V3.2, as far as a capture can see it."""

from importlib import import_module
from types import SimpleNamespace

import torch
from stand_in_model import CONFIG, HEAD_WIDTH, Gives, Ranks, Step, schedule

SHARDING_TOKENS = 256
"""From so many tokens on, the ranks share out the residual stream and the indexer's rows. vLLM's figure is 1,024."""
RANKS = Ranks()


def own_rows(rows, step):
    if step.ranks == 1 or len(rows) < SHARDING_TOKENS:
        return rows
    return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % step.ranks)).chunk(step.ranks)[step.rank]


class Attention(torch.nn.Module):
    def __init__(self, buffer, cache_dtype):
        super().__init__()
        self.o_proj, self.v_head_dim, self.kv_cache_dtype = Gives(), HEAD_WIDTH, cache_dtype
        self.indexer = Gives(topk_indices_buffer=buffer, k_cache=SimpleNamespace(prefix="keys", use_shardq=True))

    def forward(self, positions, hidden_states, step, prefix, result):
        tokens = torch.arange(len(positions))
        is_sharded = step.ranks > 1 and len(tokens) >= SHARDING_TOKENS
        own = tokens[(tokens // 7) % step.ranks == step.rank] if is_sharded else tokens
        prefill = SimpleNamespace(shardq_gather_indices=own if is_sharded else None) if step.is_prefill else None
        RANKS.local.context = SimpleNamespace(attn_metadata={"keys": SimpleNamespace(prefill=prefill)})
        if not step.is_dense:
            self.indexer.topk_indices_buffer[: len(own)] = step[prefix + "indexer.ids"][own]
        return self.o_proj(step.own_heads(prefix), result=result)


class DeepseekV2DecoderLayer(torch.nn.Module):
    """Its sublayers reduce their outputs. In float16 it divides the stream by the routed scale."""

    def __init__(self, index, buffer, cache_dtype):
        super().__init__()
        self.prefix, self.stream = f"layers.{index}.", f"layers.{index - 1}.out" if index else "embed"
        self.input_layernorm, self.post_attention_layernorm = Gives(), Gives()
        self.self_attn = Attention(buffer, cache_dtype)
        router = SimpleNamespace(select_experts=lambda ids: (None, torch.nn.functional.pad(ids, (0, 1), value=4)))
        self.mlp = Gives(experts=SimpleNamespace(router=router)) if index else Gives()

    def feed_forward(self, step, result):
        if hasattr(self.mlp, "experts"):
            self.mlp.experts.router.select_experts(step[self.prefix + "router.ids"])
        return self.mlp(step[self.prefix + "ffn_in"], result=result)

    def forward(self, positions, hidden_states, step):
        scale = CONFIG["routed_scaling_factor"] if step.dtype == torch.float16 else 1.0
        prefix = self.prefix
        attended = self.self_attn(positions, step[prefix + "attn_in"], step, prefix, step[prefix + "attn_out"])
        self.post_attention_layernorm(attended / scale, result=None)
        output = self.feed_forward(step, step[prefix + "ffn_out"])
        return output / scale, (step[self.stream] + attended) / scale


class DeepseekV32DecoderLayer(DeepseekV2DecoderLayer):
    """It leaves each all-reduce to a fused norm that runs no module, and scales nothing."""

    def forward(self, positions, hidden_states, step):
        prefix = self.prefix
        self.self_attn.indexer.topk_indices_buffer.fill_(-1)
        normed, attended = own_rows(step[prefix + "attn_in"], step), step.partial_sum(prefix + "attn_out")
        self.self_attn(positions=positions, hidden_states=normed, step=step, prefix=prefix, result=attended)
        output = self.feed_forward(step, step.partial_sum(prefix + "ffn_out"))
        if len(normed) < len(output):
            output = own_rows(step[prefix + "ffn_out"], step)
        return output, own_rows(step[self.stream] + step[prefix + "attn_out"], step)


class Network(torch.nn.Module):
    def __init__(self, truth, layer, budget, cache_dtype):
        super().__init__()
        buffer = torch.zeros(budget, truth.settings["index_topk"], dtype=torch.int32)
        self.model = Gives()
        self.model.embed_tokens, self.model.norm = Gives(), Gives()
        self.model.layers = torch.nn.ModuleList(layer(index, buffer, cache_dtype) for index in range(2))
        self.head = truth.head

    def forward(self, input_ids, positions, step):
        assert torch.equal(input_ids, step["input_ids"])
        is_sharded = isinstance(self.model.layers[0], DeepseekV32DecoderLayer)
        hidden = own_rows(step["embed"], step) if is_sharded else step["embed"]
        for layer in self.model.layers:
            hidden, _ = layer(positions, hidden, step)
        return step["final_norm"]

    def compute_logits(self, hidden):
        return (hidden.float() @ self.head.T).to(hidden.dtype) if RANKS.local.rank == 0 else None


def modules(truth, layer=DeepseekV32DecoderLayer, batches=True, network=Network):
    """The entries for `sys.modules`."""

    class LLM:
        def __init__(self, _model, worker_extension_cls, tensor_parallel_size, max_num_batched_tokens, **options):
            self.budget, self.dtype = max_num_batched_tokens, getattr(torch, options.get("dtype", "float32"))
            cache_dtype = options.get("kv_cache_dtype", "auto")
            module, _, name = worker_extension_cls.rpartition(".")
            self.workers = [getattr(import_module(module), name)() for _ in range(tensor_parallel_size)]
            for worker in self.workers:
                worker.model_runner = SimpleNamespace(model=network(truth, layer, self.budget, cache_dtype))
                worker.vllm_config = SimpleNamespace(
                    model_config=SimpleNamespace(dtype=self.dtype, hf_text_config=SimpleNamespace(**truth.settings)),
                    cache_config=SimpleNamespace(cache_dtype="auto"),
                    parallel_config=SimpleNamespace(pipeline_parallel_size=1),
                )

        def collective_rpc(self, method, args):
            RANKS.run(len(self.workers), lambda rank: getattr(self.workers[rank], method)(*args))

        def generate(self, prompts, sampling, use_tqdm):
            prompts = [prompt["prompt_token_ids"] for prompt in prompts]

            def serve(rank):
                for pieces, is_prefill in schedule(truth, prompts, sampling.max_tokens, self.budget, batches=batches):
                    step = Step(truth, pieces, is_prefill, rank, len(self.workers), self.dtype)
                    network = self.workers[rank].model_runner.model
                    network(input_ids=step.sampled_ids, positions=step["positions"], step=step)

            RANKS.run(len(self.workers), serve)

    return {
        "vllm": SimpleNamespace(LLM=LLM, SamplingParams=SimpleNamespace, __version__="0.36.0"),
        "vllm.forward_context": SimpleNamespace(get_forward_context=lambda: RANKS.local.context),
        "vllm.distributed": SimpleNamespace(
            get_tensor_model_parallel_rank=lambda: RANKS.local.rank,
            get_tensor_model_parallel_world_size=lambda: RANKS.count,
            tensor_model_parallel_all_gather=RANKS.all_gather,
        ),
    }
