"""A tiny GGUF of each architecture, and what llama.cpp computes with it. The argument is the folder of its programs."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch

import models
import vocabulary
from dsconform.capture.llama_cpp_library import LLAMA, Model
from dsconform.capture.llama_cpp_stages import ROTATED_LAYOUT, Observer
from engines import Checkpoint
from engines.llama_cpp_conversion import convert
from environments import LLAMA_CPP, LLAMA_TOOLS_BUILD
from recording import Recorder
from tiny_model import TinyModel
from traces import file_content, provenance

FOLDER = Path(__file__).parents[3] / "tests" / "inspect" / "samples" / "gguf"
_TEXTS = [files("dsconform.capture").joinpath(name).read_text(encoding="utf-8") for name in ("prose.txt", "mixed.txt")]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FEW_EXPERTS = {"hidden_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 2}
_IN_BLOCKS = _FEW_EXPERTS | {"moe_intermediate_size": 32, "n_routed_experts": 4}


def _tokenizer() -> str:
    """Bytes, and merges that would cross the edges at which V3's patterns cut a text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=384, initial_alphabet=alphabet, special_tokens=["<s>"])
    tokenizer.train_from_iterator(_TEXTS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return str(tokenizer.to_str())


def _sample(model: TinyModel, **changes: Any) -> TinyModel:
    """With YaRN's betas as llama.cpp takes them."""
    config = model.config | changes
    if yarn := config["rope_scaling"]:
        config["rope_scaling"] = yarn | {"beta_fast": 32.0, "beta_slow": 1.0}
    return replace(model, config=config, positions=model.positions if model.tokens else tuple(range(24)))


@dataclass(frozen=True)
class _Sample:
    model: TinyModel
    quantization: str | None = None
    """The type that `llama-quantize` then gives it."""
    has_old_layout: bool = False


_V3 = _sample(models.V3_GGUF, **_FEW_EXPERTS)
_WIDE = _sample(_V3, **_IN_BLOCKS | {"hidden_size": 256, "vocab_size": 16, "intermediate_size": 32, "n_group": 1})
_WIDE = _sample(_WIDE, topk_group=1, q_lora_rank=32, qk_nope_head_dim=32, v_head_dim=16, num_attention_heads=2)
_V41 = replace(
    models.V41_ENGRAM,
    tokens=tuple(5 if token == vocabulary.IMAGE_TOKEN else token for token in vocabulary.PROMPT),
)
SAMPLES = {
    "v1": _Sample(_sample(models.V1_GGUF, **_FEW_EXPERTS)),
    "v2-lite": _Sample(_sample(models.V2_LITE_GGUF, **_FEW_EXPERTS)),
    "v2-old": _Sample(_sample(models.V2_LITE_GGUF, **_FEW_EXPERTS, q_lora_rank=24), has_old_layout=True),
    "v3": _Sample(replace(_sample(_V3, vocab_size=384, bos_token_id=0), tokenizer=_tokenizer())),
    "v3-q4_k_m": _Sample(_sample(_WIDE, num_key_value_heads=2), "Q4_K_M"),
    "v32": _Sample(_sample(models.V32_GGUF, **_FEW_EXPERTS, num_nextn_predict_layers=1)),
    "glm": _Sample(_sample(models.GLM, **_FEW_EXPERTS, index_head_dim=64)),
    "v4": _Sample(_sample(models.V4_GGUF, **_IN_BLOCKS, q_lora_rank=32)),
    "v41": _Sample(_sample(_V41, **_IN_BLOCKS, engram_head_dim=32, index_n_heads=4, num_attention_heads=2)),
}


def _with_published_formats(checkpoint: Checkpoint) -> None:
    """The converter takes V4's experts only in MXFP4, and Engram's tables only in MXFP8."""
    for name, weight in list(checkpoint.weights.items()):
        is_expert = ".experts." in name
        if not is_expert and not name.endswith("engram.embed.weight"):
            continue
        groups = weight.float().unflatten(1, (-1, 32))
        exponents = (groups.abs().amax(-1, keepdim=True) / (6 if is_expert else 448)).log2().ceil()
        codes = (groups / exponents.exp2()).flatten(1)
        nibbles = ((codes.abs()[..., None] - _E2M1).abs().argmin(-1) + 8 * (codes < 0)).to(torch.uint8)
        packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)
        checkpoint.weights[name] = packed if is_expert else codes.to(torch.float8_e4m3fn)
        checkpoint.weights[name.removesuffix("weight") + "scale"] = (exponents[..., 0] + 127).to(torch.uint8)


class _OldLayout:
    """What the converter wrote before it split `kv_b_proj`. llama.cpp still loads such files."""

    def modify_tensors(self: Any, data: torch.Tensor, name: str, layer: int | None) -> Any:
        original: Any = super()
        if "kv_b_proj" in name:
            return [(self.map_tensor_name(name), data)]
        return original.modify_tensors(data, name, layer)

    def set_gguf_parameters(self: Any) -> None:
        original: Any = super()
        original.set_gguf_parameters()
        for key in ("key_length_mla", "value_length_mla"):
            self.gguf_writer.remove_key(f"deepseek2.attention.{key}")
        self.gguf_writer.add_head_count_kv(self.hparams["num_attention_heads"])
        self.gguf_writer.add_key_length(self.hparams["qk_nope_head_dim"] + self.hparams["qk_rope_head_dim"])
        self.gguf_writer.add_value_length(self.hparams["v_head_dim"])


def _write(sample: _Sample, path: Path, tools: Path) -> None:
    with TemporaryDirectory() as scratch:
        checkpoint = Checkpoint(sample.model, Path(scratch))
        if "hc_mult" in checkpoint.config:
            _with_published_formats(checkpoint)
        converted = convert(checkpoint, "MOSTLY_BF16", [_OldLayout] if sample.has_old_layout else [])
        if sample.quantization:
            subprocess.run([tools / "llama-quantize", converted, path, sample.quantization], check=True)
        else:
            shutil.copyfile(converted, path)


def _trace(model: TinyModel, path: Path) -> bytes:
    loaded = Model(path)
    observer, recorder, settings = Observer(loaded), Recorder(), LLAMA.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = 1
    with loaded.running(settings, observer.watch) as context:
        for step, rows in enumerate(model.steps()):
            context.decode(model.input_ids()[rows].tolist(), model.positions[rows])
            stages = observer.take(model.positions[rows]) | {"step": torch.full((rows.stop - rows.start,), step)}
            for stage, value in stages.items():
                recorder.add(stage, value)
    metadata = provenance(LLAMA_CPP) | {"format": "dsconform-trace-1", "command": "golden/capture/gguf_samples.py"}
    metadata["rotated_layout"] = ROTATED_LAYOUT
    return file_content({"input_ids": model.input_ids()} | recorder.stages(), metadata)


def _perplexity(tools: Path) -> None:
    chunks = ["--ctx-size", "16", "--batch-size", "16", "--chunks", "3", "--prompt", _TEXTS[0]]
    base = ["--kl-divergence-base", str(FOLDER / "v3.kld")]
    subprocess.run([tools / "llama-perplexity", "--model", FOLDER / "v3.gguf", *chunks, *base], check=True)


def main() -> None:
    """Writes every sample."""
    tools = Path(sys.argv[1])
    FOLDER.mkdir(parents=True, exist_ok=True)
    originals = {}
    for name, sample in SAMPLES.items():
        model, path = sample.model, FOLDER / f"{name}.gguf"
        _write(sample, path, tools)
        path.with_suffix(".safetensors").write_bytes(_trace(model, path))
        tokenizer = model.tokenizer if "engram_layer_ids" in model.config else None
        originals[name] = {"config": model.config, "weights": model.recipe.to_json(), "tokenizer": tokenizer}
    _perplexity(tools)
    texts = [*_TEXTS, "<s>12345 六七ひら  (x)\r\n\n  .y "]
    index = {
        "versions": provenance(LLAMA_CPP)["versions"] | {"programs": f"b{LLAMA_TOOLS_BUILD}"},
        "originals": originals,
        "tokens": {text: Model(FOLDER / "v3.gguf").encode(text) for text in texts},
    }
    (FOLDER / "index.json").write_text(json.dumps(index) + "\n")


if __name__ == "__main__":
    main()
