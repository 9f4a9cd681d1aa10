"""What a capture runs: its sequences of tokens, and how they are fed."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.resources import files
from itertools import zip_longest
from typing import Any

Encoder = Callable[[str], list[int]]

STANDARD = (("prose.txt", 21), ("mixed.txt", 70))
"""The text of each standard prompt, and the tokens in its prefill. Neither is a multiple of a page or a chunk."""
TRACE = "trace.safetensors"
"""What a capture with draft steps leaves in its folder."""
_SELECTING_TOKENS = 67
"""At least so many tokens of each long prompt see more keys than the indexer keeps."""
_LARGEST_PAGE = 128
"""SGLang cuts a prefill at whole pages of its KV cache, which have up to so many tokens."""
_CONTINUING_TOKENS = 35
"""The second long prompt leaves at least so many tokens for a later step."""


class CaptureError(Exception):
    """What the user can put right."""


@dataclass(frozen=True)
class Plan:
    """Each sequence ends in `decode_steps` tokens that are fed one at a time, whatever the model would sample."""

    sequences: list[list[int]]
    chunk: int
    """The most tokens of a prefill in one forward call."""
    decode_steps: int
    indexer_keys: int | None = None
    """For a long plan, the most tokens that a sequence can have before the indexer drops some."""
    draft_steps: int = 0
    """How many chained steps of multi-token prediction follow the main model."""

    def rounds(self) -> list[list[int]]:
        """The sequences to submit together. Short prompts go alone, since engines have a dense prefill for them."""
        indices = range(len(self.sequences))
        long = [index for index in indices if self.indexer_keys and index >= len(STANDARD)]
        return [group for group in ([index for index in indices if index not in long], long) if group]

    def prompt(self, index: int) -> list[int]:
        """The tokens of one sequence's prefill."""
        return self.sequences[index][: len(self.sequences[index]) - self.decode_steps]

    def pieces(self, index: int) -> list[range]:
        """The positions of one sequence in each forward call."""
        prefill, length = len(self.prompt(index)), len(self.sequences[index])
        starts = [*range(0, prefill, self.chunk), *range(prefill, length)]
        return [range(start, end) for start, end in zip(starts, [*starts[1:], length], strict=True)]

    def turns(self) -> list[tuple[int, range]]:
        """Each forward call's sequence and positions, in an engine where the sequences take turns."""
        rounds = zip_longest(*map(self.pieces, range(len(self.sequences))))
        return [(index, positions) for turn in rounds for index, positions in enumerate(turn) if positions is not None]

    @property
    def tokens(self) -> int:
        """How many the whole capture computes."""
        return sum(map(len, self.sequences))

    def to_json(self) -> str:
        """For an engine's worker processes."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """The inverse of `to_json`."""
        return cls(**json.loads(text))


def indexer_keys(config: dict[str, Any]) -> int | None:
    """The most tokens that a sequence can have before the indexer drops some, if the model has one."""
    if not config.get("index_topk"):
        return None
    if "v41" in config["model_type"]:
        return _shared_indexer_keys(config)
    # V4's indexer selects among compressed KV entries of four tokens each.
    return int(config["index_topk"]) * (4 if "v4" in config["model_type"] else 1)


def _shared_indexer_keys(config: dict[str, Any]) -> int:
    """V4.1 selects in two levels. The first shows only once a fifth of the candidate blocks are dropped."""
    ratios, source = config["compress_ratios"], config.get("candidate_source_layer_id", -1)
    blocks = math.ceil(1.25 * config.get("candidate_topk_blocks", 0)) if source >= 0 else 0
    candidates = blocks * config.get("candidate_block_size", 0) * ratios[source]
    return int(max(config["index_topk"] * max(ratios), candidates))


def long_chunk(keys: int) -> int:
    """A token budget that holds the first long prompt and as much of the second, even in whole pages.

    A first-come scheduler starts a prompt in what is left of a step. So only a budget of more than `keys` can put a
    sequence that has to select behind another, where its row of the indexer's scores does not start at column 0.
    """
    return 2 * _LARGEST_PAGE * math.ceil(_first_long_prompt(keys) / _LARGEST_PAGE)


def _first_long_prompt(keys: int) -> int:
    return max(keys, STANDARD[-1][1]) + _SELECTING_TOKENS


def standard_sequences(
    config: dict[str, Any], encode: Encoder | None, decode_steps: int, long: bool
) -> list[list[int]]:
    """The standard prompts and their decode steps. A model without a tokenizer gets seeded ids."""
    if "vocab_size" not in config:
        raise CaptureError("the model has no config with a `vocab_size`")
    prompts = list(STANDARD)
    if long:
        keys = indexer_keys(config)
        if keys is None:
            raise CaptureError("--long is for a model with an indexer, and this config has no `index_topk`")
        first = _first_long_prompt(keys)
        prompts += [("prose.txt", first), ("mixed.txt", long_chunk(keys) - first + _CONTINUING_TOKENS)]
    return [
        _tokens(name, prefill + decode_steps, seed, config["vocab_size"], encode)
        for seed, (name, prefill) in enumerate(prompts)
    ]


def _tokens(name: str, length: int, seed: int, vocabulary: int, encode: Encoder | None) -> list[int]:
    generator = random.Random(seed)
    if encode is None:
        return [generator.randrange(vocabulary) for _ in range(length)]
    paragraph, text = files(__package__).joinpath(name).read_text(encoding="utf-8"), ""
    # Numbers keep the repeats from being alike, which would tie the indexer's scores.
    while len(ids := encode(text)) < length:
        text += f"{generator.randrange(10_000)}. {paragraph}"
    return ids[:length]
