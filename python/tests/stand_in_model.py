"""What the stand-ins for vLLM and SGLang share: true activations to replay, a scheduler, and ranks as threads.

A stand-in computes nothing. It passes transformers' values through modules that are called, bypassed and sharded as
the engine's are, so a capture is right only if it gives those values back.
"""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from safetensors.torch import load_file

from dsconform.capture import in_transformers
from dsconform.capture.plan import Plan, standard_sequences

TOP_K = 80
"""More than a standard prompt has, as the published 2,048 is."""
HEAD_WIDTH = 16
CONFIG = {
    "model_type": "deepseek_v32",
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": HEAD_WIDTH,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "index_topk": TOP_K,
    "index_n_heads": 8,
    "index_head_dim": 16,
    "num_nextn_predict_layers": 0,
}

V4_CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": 128,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_hash_layers": 0,
    "compress_ratios": [0, 4],
    "num_attention_heads": 2,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_topk": TOP_K // 4,
    "index_n_heads": 8,
    "index_head_dim": 16,
    "num_nextn_predict_layers": 0,
}


class Truth:
    """A tiny checkpoint, and each stage of each sequence of the long plan."""

    def __init__(self, folder, settings=CONFIG):
        self.model, self.settings = folder / "model", settings
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(initializer_range=0.2, **settings)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        network.save_pretrained(self.model)
        self.head = network.lm_head.weight.detach()
        self.sequences = standard_sequences(config.to_dict(), None, 16, True)
        connections = _watch_connections(network)
        in_transformers.trace(network, Plan(self.sequences, 1024, 0), folder)
        self.stages = [
            self._load(folder / f"rank0/step{index}.safetensors")
            | {name: own[index] for name, own in connections.items()}
            for index in range(len(self.sequences))
        ]

    def _load(self, path):
        stages = {name: value if "router" in name else value[0] for name, value in load_file(path).items()}
        for name in [name for name in stages if name.endswith("indexer.ids")]:
            stages[name] = stages[name].where(stages[name] <= stages["positions"][:, None], -1)
        return stages | {"logits": stages["final_norm"] @ self.head.T}

    def rows(self, stage, pieces):
        return torch.cat([self.stages[sequence][stage][list(positions)] for sequence, positions in pieces])

    def sequence_of(self, prompt):
        return next(index for index, tokens in enumerate(self.sequences) if tokens[: len(prompt)] == prompt)


def _watch_connections(network):
    """What V4's last post step of each layer is given, in each forward call."""
    calls = defaultdict(list)

    def keep(prefix, _module, args, result):
        for stage, value in {"mid": args[0], "ffn_hc.post": result[0], "ffn_hc.comb": result[1]}.items():
            calls[prefix + stage].append(value[0])

    for index, layer in enumerate(network.model.layers):
        if hasattr(layer, "ffn_hc"):
            layer.ffn_hc.register_forward_hook(partial(keep, f"layers.{index}."))
    return calls


@dataclass
class Step:
    """One forward call on one rank. Each piece is a sequence and a range of its positions."""

    truth: Truth
    pieces: list
    is_prefill: bool
    rank: int
    ranks: int
    dtype: torch.dtype = torch.float32

    def __getitem__(self, stage):
        rows = self.truth.rows(stage, self.pieces)
        return rows.to(self.dtype) if rows.is_floating_point() else rows

    @property
    def sampled_ids(self):
        """Decode steps come with whatever the engine sampled."""
        return self["input_ids"] if self.is_prefill else torch.zeros_like(self["input_ids"])

    @property
    def is_dense(self):
        return self.is_prefill and self["positions"].max() < TOP_K

    def partial_sum(self, stage):
        return self[stage] * [[1.0], [2.0, -1.0]][self.ranks - 1][self.rank]

    def own_heads(self, prefix):
        return self[prefix + "attn.heads"].chunk(self.ranks, dim=1)[self.rank].flatten(1)


def schedule(truth, prompts, new_tokens, budget, page=1, batches=True):
    """First come, first served: prefill steps that are charged and cut in whole pages, and then decode steps."""
    sequences = [truth.sequence_of(prompt) for prompt in prompts]
    pieces, room = [], budget
    for sequence, prompt in zip(sequences, prompts, strict=True):
        done = 0
        while done < len(prompt):
            end = min(len(prompt), done + room)
            pieces.append((sequence, range(done, end)))
            room -= -((done - end) // page) * page
            done = end
            if room == 0 or not batches:
                yield pieces, True
                pieces, room = [], budget
    if pieces:
        yield pieces, True
    for step in range(new_tokens - 1):
        ends = [len(prompt) + step for prompt in prompts]
        yield [(sequence, range(end, end + 1)) for sequence, end in zip(sequences, ends, strict=True)], False


class Ranks:
    """Runs a function on each rank at once."""

    def __init__(self):
        self.local = threading.local()

    def run(self, count, function):
        self.count, self._parts, self._barrier = count, [None] * count, threading.Barrier(count, timeout=60)

        def on(rank):
            self.local.rank = rank
            function(rank)

        with ThreadPoolExecutor(count) as threads:
            list(threads.map(on, range(count)))

    def all_gather(self, part, dim):
        self._parts[self.local.rank] = part
        self._barrier.wait()
        whole = torch.cat(self._parts, dim)
        self._barrier.wait()
        return whole


class Gives(torch.nn.Module):
    """A module that ignores its inputs, and returns the keyword argument `result`."""

    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)

    def forward(self, *_inputs, result, **_keywords):
        return result
