"""The trained Llama or Granite-MoE checkpoint that a conversion reads."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

Config = dict[str, Any]
Weights = dict[str, Tensor]

_FILES = ["*.json", "*.txt", "model*.safetensors"]


class ConversionError(Exception):
    """The source, or what is asked of it, is beyond the method."""


class Source:
    """A folder or a hub id. Each tensor is read when it is asked for, in float32."""

    def __init__(self, name: str) -> None:
        self.folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_FILES))
        self.config: Config = json.loads((self.folder / "config.json").read_text())
        if self.config.get("model_type") not in ("llama", "granitemoe"):
            raise ConversionError(f"{name} is neither a Llama nor a Granite-MoE model")
        for key in ("rope_scaling", "attention_bias", "mlp_bias"):
            if self.config.get(key):
                raise ConversionError(f"{name} sets `{key}`, which the conversion would lose")
        shards = [safe_open(path, "pt") for path in sorted(self.folder.glob("model*.safetensors"))]
        self._shards = {key: shard for shard in shards for key in shard.offset_keys()}

    @property
    def has_experts(self) -> bool:
        """Whether its layers are MoE blocks."""
        return "num_local_experts" in self.config

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise ConversionError(f"{self.folder} has no tensor `{key}`")
        return self._shards[key].get_tensor(key).float()

    def __contains__(self, key: str) -> bool:
        return key in self._shards
