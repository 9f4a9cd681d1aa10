"""Decodes one matrix of a quantised copy with its writer's own package: `decoded.py TOOL FOLDER`.

The scales are widened to float32 first, so that no product is rounded. The folder gains `decoded.json`, with the
SHA-256 of the float32 values, in which zero has no sign.
"""

import hashlib
import json
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from quantizers import TOOLS

_MATRIX = "model.layers.0.self_attn.o_proj."
Parts = dict[str, torch.Tensor]


def _llm_compressor(parts: Parts, section: Any) -> Any:
    [group] = section["config_groups"].values()
    scheme = import_module("compressed_tensors.quantization").QuantizationScheme(**group)
    compressor = import_module("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(parts, scheme)["weight"]


def _gptq_model(parts: Parts, section: Any) -> Any:
    tool, bits = import_module("gptqmodel.utils.model_dequant"), section["bits"]
    zeros = tool._correct_gptq_v1_qzeros(parts["qzeros"], bits) if section["format"] == "gptq" else parts["qzeros"]
    groups = parts["g_idx"].long()
    return (
        (tool.unpack_rows(parts["qweight"], bits) - tool.unpack_cols(zeros, bits)[groups]) * parts["scales"][groups]
    ).T


def _auto_awq(parts: Parts, section: Any) -> Any:
    tensors = (parts[name] for name in ("qweight", "qzeros", "scales"))
    return import_module("awq.utils.packing_utils").dequantize_gemm(*tensors, section["bits"], section["group_size"]).T


def _mlx_convert(parts: Parts, section: Any) -> Any:
    mx = import_module("mlx.core")
    arrays = [mx.array(parts[name].numpy()) for name in ("weight", "scales", "biases") if name in parts]
    settings = {key: section.get(_MATRIX[:-1], section).get(key) for key in ("group_size", "bits")}
    return torch.tensor(mx.dequantize(*arrays, mode=section["mode"], dtype=mx.float32, **settings).tolist())


def main() -> None:
    """Writes the file."""
    tool, folder = sys.argv[1], Path(sys.argv[2])
    stored = load_file(folder / "model.safetensors").items()
    parts = {
        name.removeprefix(_MATRIX): tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in stored
        if name.startswith(_MATRIX)
    }
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    values = (globals()[f"_{tool}"](parts, section).float() + 0.0).contiguous()
    packages = (TOOLS[tool].engine, *TOOLS[tool].other_packages)
    record = {
        "sha256": hashlib.sha256(values.numpy().tobytes()).hexdigest(),
        "versions": {package: version(package) for package in packages},
    }
    (folder / "decoded.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
