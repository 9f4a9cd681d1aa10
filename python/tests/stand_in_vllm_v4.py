"""The layers of vLLM 0.36's V4, as far as a capture can see them."""

from types import SimpleNamespace

import stand_in_vllm
import torch
from stand_in_model import Gives


class Attention(torch.nn.Module):
    def __init__(self, buffer, cache_dtype):
        super().__init__()
        self.kv_cache_dtype, self.indexer = cache_dtype, None if buffer is None else Gives(topk_indices_buffer=buffer)

    def forward(self, positions, _x, step, prefix, result):
        if self.indexer is not None:
            self.indexer.topk_indices_buffer[: len(positions)] = step[prefix + "indexer.ids"]
        return result


class FusedLayer(torch.nn.Module):
    """It returns the MoE's output and what the post step needs, and takes the embedding as it is."""

    is_sharded = False

    def __init__(self, index, buffer, cache_dtype):
        super().__init__()
        self.prefix, self.attn = f"layers.{index}.", Attention(buffer if index else None, cache_dtype)
        self.ffn = Gives(experts=SimpleNamespace(router=SimpleNamespace(select_experts=lambda ids: (None, ids))))

    def own(self, step, stage):
        return step[stage]

    def embedding(self, step):
        return self.own(step, "embed")

    def route(self, step):
        self.ffn.experts.router.select_experts(step[self.prefix + "router.ids"])

    def forward(self, _x, positions, step):
        attended = (step.partial_sum if self.is_sharded else step.__getitem__)(self.prefix + "attn_out")
        self.attn(positions, step[self.prefix + "attn_in"], step, self.prefix, attended)
        self.route(step)
        stages = ("ffn_in", "ffn_out", "mid", "ffn_hc.post", "ffn_hc.comb")
        x, output, mid, post, comb = (self.own(step, self.prefix + stage) for stage in stages)
        return self.ffn(x, result=output), mid, post[..., None], comb


class ShardedLayer(FusedLayer):
    """With MegaMoE, each rank holds a padded share of the rows in every step."""

    is_sharded = True

    def __init__(self, *settings):
        super().__init__(*settings)
        self.ffn = Gives(experts=Gives(), use_native_mega_moe=True)

    def own(self, step, stage):
        rows = step[stage]
        padding = rows.new_zeros(-len(rows) % step.ranks, *rows.shape[1:])
        return torch.cat([rows, padding]).chunk(step.ranks)[step.rank]

    def route(self, step):
        self.ffn.experts(None, None, self.own(step, self.prefix + "router.ids"), result=None)


class UnfusedLayer(FusedLayer):
    """It takes and returns whole streams."""

    def embedding(self, step):
        return step["embed"][:, None].expand(-1, 4, -1)

    def forward(self, x, positions, step):
        super().forward(x, positions, step)
        return step[self.prefix + "out"], None, None, None


class Network(stand_in_vllm.Network):
    def __init__(self, truth, layer, budget, cache_dtype):
        super().__init__(truth, layer, budget, cache_dtype)
        self.model.use_sequence_parallel = layer.is_sharded

    def forward(self, input_ids, positions, step):
        assert torch.equal(input_ids, step["input_ids"])
        x = self.model.layers[0].embedding(step)
        for layer in self.model.layers:
            x, *_ = layer(x, positions, step)
        return step["final_norm"]
