"""A tiny model with its input, and the checkpoint that engines load it from."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from generator import Generator
from layouts import Config, tensor_shapes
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

    def input_ids(self) -> torch.Tensor:
        """One seeded token for each position, all different while the vocabulary lasts."""
        order = Generator(self.recipe.seed, "input_ids").permutation(self.config["vocab_size"])
        return torch.tensor([order[index % len(order)] for index in range(len(self.positions))])

    def config_text(self) -> str:
        """The content of `config.json`."""
        return json.dumps(self.config, sort_keys=True)

    def weights(self) -> dict[str, torch.Tensor]:
        """The checkpoint's tensors, by their published names."""
        return {
            name: self.recipe.expert_table(name, shape, self.config["n_routed_experts"])
            if name.endswith("tid2eid")
            else self.recipe.weight(name, shape)
            for name, shape in tensor_shapes(self.config).items()
        }

    def write_checkpoint(self, folder: Path) -> None:
        """Writes `config.json` and `model.safetensors` into `folder`."""
        (folder / "config.json").write_text(self.config_text())
        save_file(self.weights(), folder / "model.safetensors", metadata={"format": "pt"})
