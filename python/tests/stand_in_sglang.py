"""SGLang 1.0 with V3.2 on a GPU, as far as a capture can see it."""

from importlib import import_module
from types import SimpleNamespace

import torch
from stand_in_model import CONFIG, HEAD_WIDTH, TOP_K, Gives, Ranks, Step, schedule

RANKS = Ranks()


def indexer_metadata(_layer_id, batch):
    """A prefill's top-k may give columns among all of the batch's keys, and a decode step's gives KV slots."""
    step = batch.step
    lengths = torch.tensor([positions.stop for _, positions in step.pieces])
    rows = torch.tensor([len(positions) for _, positions in step.pieces])
    page_table = torch.stack([1024 * (sequence + 1) - torch.arange(lengths.max()) for sequence, _ in step.pieces])
    return SimpleNamespace(
        force_unfused_topk=batch.transform == "NONE",
        topk_transform_method=SimpleNamespace(name=batch.transform if step.is_prefill else "PAGED"),
        attn_metadata=SimpleNamespace(topk_indices_offset=(lengths.cumsum(0) - lengths).repeat_interleave(rows)),
        get_page_table_1=lambda: page_table,
        slots_by_row=page_table.repeat_interleave(rows, dim=0),
    )


class Attention(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.v_head_dim = index, HEAD_WIDTH
        self.o_proj, self.indexer = Gives(), Gives(index_topk=TOP_K)

    def forward(self, positions, hidden_states, forward_batch):
        step, prefix = forward_batch.step, f"layers.{self.index}."
        if not step.is_dense:
            ids, metadata = step[prefix + "indexer.ids"], indexer_metadata(self.index, forward_batch)
            if not metadata.force_unfused_topk:
                columns = ids + metadata.attn_metadata.topk_indices_offset[:, None]
                slots = metadata.slots_by_row.gather(1, ids.clamp(min=0).long())
                ids = (columns if metadata.topk_transform_method.name == "RAGGED" else slots).where(ids >= 0, -1)
            self.indexer(layer_id=self.index, forward_batch=forward_batch, result=ids)
        self.o_proj(step.own_heads(prefix), result=(step.partial_sum(prefix + "attn_out"), None))


class Layer(torch.nn.Module):
    """Its norms are fused with the all-reduce, so their modules never run."""

    def __init__(self, index):
        super().__init__()
        self.prefix, self.stream = f"layers.{index}.", f"layers.{index - 1}.out" if index else "embed"
        self.input_layernorm, self.post_attention_layernorm, self.self_attn = Gives(), Gives(), Attention(index)
        self.mlp = Gives(config=SimpleNamespace(**CONFIG))
        if index:
            self.mlp.topk = Gives()

    def forward(self, positions, batch):
        step = batch.step
        batch.residual_stream = SimpleNamespace(residual=step[self.stream])
        self.self_attn(positions=positions, hidden_states=step[self.prefix + "attn_in"], forward_batch=batch)
        self.mlp(step[self.prefix + "ffn_in"], batch, result=None)
        if hasattr(self.mlp, "topk"):
            is_shown = step.is_prefill or batch.shows_decode_routing
            self.mlp.topk(result=SimpleNamespace(topk_ids=step[self.prefix + "router.ids"]) if is_shown else object())


class Body(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.norm = Gives(), Gives(weight=torch.ones(1))
        self.layers = torch.nn.ModuleList(map(Layer, range(2)))

    def forward(self, input_ids, positions, batch):
        if batch is not None:
            assert torch.equal(input_ids, batch.step["input_ids"])
            self.embed_tokens(result=batch.step["embed"])
            for layer in self.layers:
                layer(positions, batch)
            self.norm(result=(batch.step["final_norm"], batch.step["layers.1.out"]))


def modules(truth, page=64, pool=None, batches=True, transform="PAGED", shows_decode_routing=True):
    """The entries for `sys.modules`."""

    class Engine:
        def __init__(self, tp_size, chunked_prefill_size, forward_hooks, **_options):
            assert chunked_prefill_size % page == 0, "chunked_prefill_size must be divisible by page_size"
            self.budget, self.models = chunked_prefill_size, [(Body(), Gives()) for _ in range(tp_size)]
            module, _, name = forward_hooks[0]["hook_factory"].partition(":")
            for body, head in self.models:
                hook = getattr(import_module(module), name)(forward_hooks[0]["config"])
                body.register_forward_hook(hook)
                head.register_forward_hook(hook)

        def generate(self, input_ids, sampling_params):
            RANKS.run(len(self.models), lambda rank: self._serve(rank, input_ids, sampling_params["max_new_tokens"]))

        def _serve(self, rank, prompts, new_tokens):
            body, head = self.models[rank]
            if prompts == [0]:
                body(None, None, None)
                head(result=SimpleNamespace(next_token_logits=torch.zeros(1, CONFIG["vocab_size"])))
                return
            for pieces, is_prefill in schedule(truth, prompts, new_tokens, self.budget, page, batches):
                step = Step(truth, pieces, is_prefill, rank, len(self.models))
                batch = SimpleNamespace(step=step, transform=transform, shows_decode_routing=shows_decode_routing)
                body(step.sampled_ids, step["positions"], batch)
                last = [(sequence, positions[-1:]) for sequence, positions in pieces]
                head(result=SimpleNamespace(next_token_logits=truth.rows("logits", last)))

        def shutdown(self):
            pass

    return {
        "sglang": SimpleNamespace(Engine=Engine, __version__="1.0.1"),
        "sglang.srt.model_executor.forward_context": SimpleNamespace(
            get_attn_backend=lambda: SimpleNamespace(get_indexer_metadata=indexer_metadata),
            get_token_to_kv_pool=lambda: pool or SimpleNamespace(dtype=torch.float32),
        ),
    }
