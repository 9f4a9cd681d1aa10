"""Writes a tiny model as a GGUF file through llama.cpp's own converter."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from engines import Checkpoint

sys.path.insert(0, str(Path(sys.prefix, "source", "vendor", "llama.cpp")))
_UPSTREAM = import_module("conversion")
GGUF = import_module("gguf")
_OUTER_KEYS = ("architectures", "model_type", "image_token_id", "vision_config")


class _AnyVocabulary:
    """The converter knows only the tokenizers of published models."""

    def set_vocab(self: Any) -> None:
        if self.model_arch == GGUF.MODEL_ARCH.DEEPSEEK2 and (self.dir_model / "tokenizer.json").exists():
            self._set_vocab_gpt2()
            self.gguf_writer.add_add_bos_token(True)
        else:
            self._set_vocab_none()
            self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    def get_vocab_base_pre(self, _tokenizer: Any) -> str:
        return "deepseek-v3"


class _Unquantized:
    """For V4 and V4.1, the converter takes only quantised experts and tables, and keeps bfloat16 matrices."""

    def _write_mxfp4_experts(self: Any, layer: int, matrix: str, key: Any) -> list[str]:
        experts = range(self.hparams["n_routed_experts"])
        stacked = torch.stack([self._take(f"layers.{layer}.ffn.experts.{e}.{matrix}.weight") for e in experts])
        self.gguf_writer.add_tensor(self.format_tensor_name(key, layer), stacked.numpy())
        return []

    _write_mxfp4_expert_tensor = _write_mxfp4_experts

    def _write_engram_tables(self: Any, layers: list[int]) -> None:
        joined = torch.cat([self._take(f"layers.{layer}.engram.embed.weight") for layer in layers])
        self.gguf_writer.add_tensor(self.format_tensor_name(GGUF.MODEL_TENSOR.PER_LAYER_TOKEN_EMBD), joined.numpy())

    def _take(self: Any, name: str) -> torch.Tensor:
        return self.model_tensors.pop(name)().float()

    def tensor_force_quant(self, *_tensor: Any) -> Any:
        return GGUF.GGMLQuantizationType.F32


def convert(checkpoint: Checkpoint, file_type: str = "ALL_F32", overrides: Sequence[type] = ()) -> Path:
    """Writes the checkpoint, and returns the GGUF file beside it. `overrides` replace methods of the converter."""
    original = _UPSTREAM.get_model_class(checkpoint.config["architectures"][0])
    changes: list[type] = [*overrides, _AnyVocabulary]
    checkpoint.adaptations.append("The GGUF has no vocabulary, since the converter knows only published tokenizers.")
    if checkpoint.config["model_type"].startswith("deepseek_v4") and file_type == "ALL_F32":
        changes.append(_Unquantized)
        checkpoint.adaptations.append(
            "The converter's methods that copy MXFP4 experts and FP8 Engram tables are replaced by ones that write "
            "the same GGUF tensors in float32, since a quantised matrix product would round its activations."
        )
    if checkpoint.config["model_type"] == "deepseek_v41":
        outer = {key: checkpoint.config.pop(key) for key in _OUTER_KEYS if key in checkpoint.config}
        checkpoint.config = outer | {"text_config": checkpoint.config | {"model_type": "deepseek_v41_text"}}
        checkpoint.adaptations.append(
            "The language model's settings are under text_config, as in the published config."
        )
    elif checkpoint.config.get("q_lora_rank", 0) is None:
        checkpoint.config["q_lora_rank"] = 0
        checkpoint.adaptations.append("q_lora_rank is 0 in place of null, or llama.cpp would not load the file.")
    folder = checkpoint.write()
    path = folder / "model.gguf"
    converter = type("Converter", (*changes, original), {"model_arch": original.model_arch})
    converter(folder, GGUF.LlamaFileType[file_type], path, eager=True).write()
    return path
