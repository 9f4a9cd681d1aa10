"""A capture of a GGUF in llama.cpp. Each sequence has a KV cache of its own, and they take turns."""

import math
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from dsconform.capture.dump import Dump
from dsconform.capture.llama_cpp_library import LLAMA, Model
from dsconform.capture.llama_cpp_stages import ARCHITECTURES, ROTATED_LAYOUT, Observer
from dsconform.capture.plan import CaptureError, Encoder, Plan
from dsconform.capture.settings import engine_arguments

_CACHE_TYPES = {"f32": (0, "float32"), "f16": (1, "float16"), "bf16": (30, "bfloat16")}
"""llama.cpp's name of each, with ggml's number and a trace's `cache_dtype`."""
_CACHE_PADDING = 256
"""llama.cpp gives each sequence a multiple of this many positions, and warns if it has to round."""


@lru_cache(maxsize=1)
def _load(model: str, gpu_layers: int) -> Model:
    if not Path(model).is_file():
        raise CaptureError(f"{model} is no file; llama.cpp takes a GGUF, or the first of its splits")
    loaded = Model(Path(model), gpu_layers)
    if loaded.architecture not in ARCHITECTURES:
        raise CaptureError(f"{model} has the architecture `{loaded.architecture}`, which is not DeepSeek's")
    return loaded


def describe(model: str, options: dict[str, Any]) -> tuple[dict[str, Any], Encoder | None]:
    """The keys of a config that a plan needs, and the tokenizer."""
    loaded = _load(model, options.get("n_gpu_layers", 0))
    config = {
        "model_type": loaded.architecture.replace("deepseek4", "deepseek_v4"),
        "vocab_size": loaded.vocabulary_size,
        "index_topk": loaded.count("attention.indexer.top_k"),
        "compress_ratios": loaded.counts("attention.compress_ratios"),
        "candidate_source_layer_id": loaded.count("attention.indexer.candidate_source_layer", -1),
        "candidate_topk_blocks": loaded.count("attention.indexer.candidate_top_k_blocks"),
        "candidate_block_size": loaded.count("attention.indexer.candidate_block_size"),
    }
    return config, loaded.encode if loaded.has_tokenizer else None


def _settings(plan: Plan, cache_type: int, options: dict[str, Any]) -> Any:
    """Any other option is a field of `llama_context_params`."""
    settings = LLAMA.llama_context_default_params()
    threads = os.cpu_count() or 1
    length = math.ceil((max(map(len, plan.sequences)) + plan.chunk) / _CACHE_PADDING) * _CACHE_PADDING
    defaults = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": len(plan.sequences) * length}
    fixed = {"n_batch": plan.chunk, "n_ubatch": plan.chunk, "n_seq_max": len(plan.sequences), "kv_unified": False}
    for key, value in engine_arguments(defaults, options, fixed | {"type_k": cache_type, "type_v": cache_type}).items():
        if not isinstance(getattr(settings, key, None), int | float):
            raise CaptureError(f"llama.cpp's context has no setting `{key}`")
        try:
            setattr(settings, key, value)
        except TypeError as error:
            raise CaptureError(f"`{key}={value}`: {error}") from error
    return settings


def capture(model: str, plan: Plan, folder: Path, ranks: int, options: dict[str, Any]) -> None:
    """Loads the model and traces it."""
    if ranks > 1:
        raise CaptureError("llama.cpp can be captured on one rank only")
    loaded = _load(model, options.pop("n_gpu_layers", 0))
    cache = str(options.pop("cache_type", "f16"))
    if cache not in _CACHE_TYPES:
        raise CaptureError(f"`cache_type={cache}` cannot be judged; it must be one of {', '.join(_CACHE_TYPES)}")
    cache_type, cache_dtype = _CACHE_TYPES[cache]
    settings = _settings(plan, cache_type, options)
    if cache == "f32" and settings.flash_attn_type != LLAMA.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        cache_dtype = "float16"  # Flash attention casts a float32 cache to this before it reads it.
    metadata = {"engine": "llama.cpp", "engine_version": LLAMA.__version__, "dtype": "float32"}
    dump = Dump(folder, 0, 1, plan, metadata | {"cache_dtype": cache_dtype, "rotated_layout": ROTATED_LAYOUT})
    dump.write_map({})
    observer = Observer(loaded)
    with loaded.running(settings, observer.watch) as context:
        for index, positions in plan.turns():
            context.decode(plan.sequences[index][positions.start : positions.stop], positions, index)
            for stage, rows in observer.take(positions).items():
                if len(rows) != len(positions):
                    raise CaptureError(
                        f"llama.cpp computed `{stage}` for {len(rows)} of a step's {len(positions)} tokens"
                    )
                dump.add(stage, (rows[-1:] if stage == "logits" else rows)[None])
            dump.tokens(plan, index, positions)
            dump.end_step()
