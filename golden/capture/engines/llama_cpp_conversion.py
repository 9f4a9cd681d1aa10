"""Writes V4.1 as a GGUF file through llama.cpp's own converter, with every tensor in float32."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from engines import Checkpoint

sys.path.insert(0, str(Path(sys.prefix, "source", "vendor", "llama.cpp")))
_UPSTREAM = import_module("conversion.deepseek41")
_GGUF = _UPSTREAM.gguf
_Original: Any = _UPSTREAM.DeepseekV41Model
_OUTER_KEYS = ("architectures", "model_type", "image_token_id", "vision_config")


class _Converter(_Original):
    """The original takes only quantised experts and tables, and only the tokenizers of published models."""

    model_arch = _Original.model_arch

    def set_vocab(self) -> None:
        self._set_vocab_none()
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    def _write_mxfp4_experts(self, layer: int, matrix: str, key: Any) -> None:
        experts = range(self.hparams["n_routed_experts"])
        stacked = torch.stack([self._take(f"layers.{layer}.ffn.experts.{e}.{matrix}.weight") for e in experts])
        self.gguf_writer.add_tensor(self.format_tensor_name(key, layer), stacked.numpy())

    def _write_engram_tables(self, layers: list[int]) -> None:
        joined = torch.cat([self._take(f"layers.{layer}.engram.embed.weight") for layer in layers])
        self.gguf_writer.add_tensor(self.format_tensor_name(_GGUF.MODEL_TENSOR.PER_LAYER_TOKEN_EMBD), joined.numpy())

    def _take(self, name: str) -> torch.Tensor:
        return self.model_tensors.pop(name)().float()


def convert(checkpoint: Checkpoint) -> Path:
    """Writes the checkpoint, and returns the GGUF file beside it."""
    outer = {key: checkpoint.config.pop(key) for key in _OUTER_KEYS if key in checkpoint.config}
    checkpoint.config = outer | {"text_config": checkpoint.config | {"model_type": "deepseek_v41_text"}}
    folder = checkpoint.write()
    path = folder / "model.gguf"
    _Converter(folder, _GGUF.LlamaFileType.ALL_F32, path, eager=True).write()
    checkpoint.adaptations += [
        "The language model's settings are given under text_config, as in the published config.",
        "The converter's methods that copy MXFP4 experts and FP8 Engram tables are replaced by ones that write the "
        "same GGUF tensors in float32, since a quantised matrix product would round its activations.",
        "The GGUF has no vocabulary, since the converter knows only published pre-tokenizers. The converter still "
        "derives Engram's token classes from the tokenizer, and its primes and multipliers from the config.",
    ]
    return path
