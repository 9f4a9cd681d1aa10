"""What a capture runs: its sequences of tokens, and how they are fed."""

import json
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any

Encoder = Callable[[str], list[int]]

STANDARD = (("prose.txt", 21), ("mixed.txt", 70))
"""The text of each standard prompt, and the tokens in its prefill. Neither is a multiple of a page or a chunk."""
_SELECTING_TOKENS = 67
"""So many of the long prompt's tokens see more keys than the indexer keeps."""


class CaptureError(Exception):
    """What the user can put right."""


@dataclass(frozen=True)
class Plan:
    """Each sequence ends in `decode_steps` tokens that are fed one at a time, whatever the model would sample."""

    sequences: list[list[int]]
    chunk: int
    """The most tokens of a prefill in one forward call."""
    decode_steps: int

    def prompt(self, index: int) -> list[int]:
        """The tokens of one sequence's prefill."""
        return self.sequences[index][: len(self.sequences[index]) - self.decode_steps]

    def pieces(self, index: int) -> list[range]:
        """The positions of one sequence in each forward call."""
        prefill, length = len(self.prompt(index)), len(self.sequences[index])
        starts = [*range(0, prefill, self.chunk), *range(prefill, length)]
        return [range(start, end) for start, end in zip(starts, [*starts[1:], length], strict=True)]

    def to_json(self) -> str:
        """For an engine's worker processes."""
        return json.dumps(asdict(self))


def standard_sequences(
    config: dict[str, Any], encode: Encoder | None, decode_steps: int, long: bool
) -> list[list[int]]:
    """The standard prompts and their decode steps. A model without a tokenizer gets seeded ids."""
    if "vocab_size" not in config:
        raise CaptureError("the model has no config with a `vocab_size`")
    prompts = list(STANDARD)
    if long:
        if not config.get("index_topk"):
            raise CaptureError("--long is for a model with an indexer, and this config has no `index_topk`")
        # V4's indexer selects among compressed KV entries of four tokens each.
        keys = config["index_topk"] * (4 if "v4" in config["model_type"] else 1)
        prompts.append(("prose.txt", max(keys, STANDARD[-1][1]) + _SELECTING_TOKENS))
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
