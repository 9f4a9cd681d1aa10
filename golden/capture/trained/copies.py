"""Quantised copies of a trained model, each from its real tool."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from environments import DEFAULT_ROOT, llama_tools
from quantizers import quantize
from trained.folders import kept

GGUF_FILE = "model.gguf"
_TEXTS = sorted({text for text in topics.values() if len(text) > 2000})[:8]
"""Some longer topics of Python's manual, to calibrate on."""


def _llama(program: str, *arguments: str | Path) -> None:
    """Its libraries are its own, and not those on the library path."""
    variables = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"}
    subprocess.run([llama_tools(DEFAULT_ROOT) / program, *arguments], env=variables, check=True, capture_output=True)


def _converted(model: Path, output: Path) -> None:
    """With llama.cpp's converter, unedited. It leaves out a `q_lora_rank` of null, which its loader then misses."""
    source = shutil.copytree(model, output / "source")
    config = json.loads((model / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"q_lora_rank": config["q_lora_rank"] or 0}))
    converter = Path(sys.prefix, "source", "vendor", "llama.cpp", "convert_hf_to_gguf.py")
    command: list[str | Path] = [
        sys.executable,
        converter,
        source,
        "--outtype",
        "bf16",
        "--outfile",
        output / GGUF_FILE,
    ]
    subprocess.run(command, check=True, capture_output=True)
    shutil.rmtree(source)


def _importance(model: Path, output: Path) -> None:
    (output / "text").write_text("\n".join(_TEXTS))
    chunks = ("--ctx-size", "256", "--chunks", "8")
    _llama(
        "llama-imatrix",
        "-m",
        copy(model, "BF16") / GGUF_FILE,
        "-f",
        output / "text",
        "-o",
        output / "imatrix.gguf",
        *chunks,
    )


def _in_ggml(kind: str, model: Path, output: Path) -> None:
    importance = kept(model.with_name("importance"), partial(_importance, model)) / "imatrix.gguf"
    _llama("llama-quantize", "--imatrix", importance, copy(model, "BF16") / GGUF_FILE, output / GGUF_FILE, kind)


def _with_tool(tool: str, recipe: str, group: int, model: Path, output: Path) -> None:
    encode = AutoTokenizer.from_pretrained(model).encode
    texts = output.with_suffix(".json")
    texts.write_text(json.dumps([encode(text)[:128] for text in _TEXTS]))
    output.rmdir()
    group = math.gcd(group, json.loads((model / "config.json").read_text())["hidden_size"])
    quantize(tool, recipe, group, source=model, texts=texts, output=output)


COPIES: dict[str, Callable[[Path, Path], None]] = {
    "BF16": _converted,
    **{kind: partial(_in_ggml, kind) for kind in ("Q8_0", "Q4_K_M", "IQ4_XS", "IQ2_XS")},
    "FP8_DYNAMIC": partial(_with_tool, "llm_compressor", "FP8_DYNAMIC", 128),
    "GPTQ": partial(_with_tool, "gptq_model", "gptq", 128),
    "AWQ": partial(_with_tool, "auto_awq", "awq-with-router", 128),
    "W4A16": partial(_with_tool, "llm_compressor", "W4A16", 128),
    # The converted model's heads have only 32 channels without RoPE.
    "MLX": partial(_with_tool, "mlx_convert", "4bit", 32),
}


def copy(model: Path, name: str) -> Path:
    """The folder of one of `COPIES`, which lies beside that of the `model`."""
    return kept(model.with_name(name), partial(COPIES[name], model))
