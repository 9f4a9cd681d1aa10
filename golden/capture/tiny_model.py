"""A tiny model with its input."""

import json
from dataclasses import dataclass
from itertools import pairwise

import torch

from generator import Generator
from layouts import Config, copied_tensors, tensor_shapes
from recipe import Recipe


@dataclass(frozen=True)
class TinyModel:
    """Everything that decides a trace, apart from the engine and its number format."""

    name: str
    description: str
    areas: tuple[str, ...]
    config: Config
    recipe: Recipe
    positions: tuple[int, ...]
    decode_steps: int = 4
    """How many of the last tokens an engine with a cache computes one at a time."""
    left_out: tuple[str, ...] = ()
    """Shell patterns for the stages that would make the golden too large."""
    chunk_ends: tuple[int, ...] = ()
    """The length of the sequence after each chunk of the prefill but the last."""
    tokens: tuple[int, ...] = ()
    tokenizer: str | None = None
    """The content of `tokenizer.json`, for a model with Engram."""

    def input_ids(self) -> torch.Tensor:
        """`tokens`, or else one seeded token for each position, all different while the vocabulary lasts."""
        if self.tokens:
            return torch.tensor(self.tokens)
        order = Generator(self.recipe.seed, "input_ids").permutation(self.config["vocab_size"])
        return torch.tensor([order[index % len(order)] for index in range(len(self.positions))])

    def step_ends(self) -> list[int]:
        """The length of the sequence after each chunk of the prefill and after each decode step."""
        return [*self.chunk_ends, *range(len(self.positions) - self.decode_steps, len(self.positions) + 1)]

    def steps(self) -> list[slice]:
        """The tokens of each forward call."""
        return [slice(start, end) for start, end in pairwise([0, *self.step_ends()])]

    def config_text(self) -> str:
        """The content of `config.json`."""
        return json.dumps(self.config, sort_keys=True)

    def weights(self) -> dict[str, torch.Tensor]:
        """The checkpoint's tensors, by their published names."""
        weights = {
            name: self.recipe.expert_table(name, shape, self.config["n_routed_experts"])
            if name.endswith("tid2eid")
            else self.recipe.weight(name, shape)
            for name, shape in tensor_shapes(self.config).items()
        }
        return weights | {copy: weights[name].clone() for copy, name in copied_tensors(self.config).items()}
