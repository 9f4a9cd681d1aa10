"""What llama.cpp's `gguf` package and ggml's quantisers make of every quantised type.

`decoded.json` has the SHA-256 of the float32 values that the package decodes from seeded random blocks, with every NaN
made the same. `types.gguf` has one matrix of the sample `v3-q4_k_m` in each type, from ggml's quantiser.
"""

import ctypes
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from engines.llama_cpp_conversion import GGUF
from generator import Generator
from samples.gguf_models import FOLDER, SAMPLES

_BLOCKS = 2048
"""So many reach every entry of the largest codebook about 30 times."""
_MATRIX = "model.layers.1.mlp.shared_experts.up_proj.weight"
_LIBRARY = ctypes.CDLL(str(Path(sys.prefix, "build", "bin", "libggml-base.so")))


def _hash_of_decoded(kind: Any) -> str:
    words = Generator(0, kind.name).words(_BLOCKS * GGUF.GGML_QUANT_SIZES[kind][1] // 8)
    with np.errstate(all="ignore"):
        values = GGUF.dequantize(words.view(np.uint8), kind).astype(np.float32)
    return hashlib.sha256(np.where(np.isnan(values), np.float32("nan"), values).tobytes()).hexdigest()


def _quantized(matrix: Any, kind: Any) -> Any:
    """The columns' importances differ as widely as those of a trained model."""
    importance = np.exp(Generator(0, "importance").bells(matrix.shape[1]).astype(np.float32))
    blocks = np.zeros(GGUF.quant_shape_to_byte_shape(matrix.shape, kind), np.uint8)
    source, target, weights = (ctypes.c_void_p(array.ctypes.data) for array in (matrix, blocks, importance))
    _LIBRARY.ggml_quantize_chunk(kind.value, source, target, *map(ctypes.c_int64, (0, *matrix.shape)), weights)
    return blocks


def main() -> None:
    """Writes both files."""
    kinds = [kind for kind in GGUF.quants._type_traits if kind.name != "BF16"]
    (FOLDER / "decoded.json").write_text(
        json.dumps({kind.name: _hash_of_decoded(kind) for kind in kinds}, indent=1) + "\n"
    )
    matrix = SAMPLES["v3-q4_k_m"].model.weights()[_MATRIX].float().numpy()
    writer = GGUF.GGUFWriter(FOLDER / "types.gguf", "none")
    for kind in kinds:
        writer.add_tensor(kind.name, _quantized(matrix, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
