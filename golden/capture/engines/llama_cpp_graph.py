"""V4.1 in llama.cpp's library, unmodified. Its evaluation callback shows the named nodes of each step's graph."""

import ctypes
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engines import Job
from engines.llama_cpp_conversion import convert
from generator import Generator
from recording import Recorder, Stages
from tiny_model import TinyModel
from traces import Trace

os.environ["LLAMA_CPP_LIB_PATH"] = str(Path(sys.prefix, "build", "bin"))
_LLAMA = import_module("llama_cpp")
_TYPES = {_LLAMA.GGML_TYPE_F32: np.float32, _LLAMA.GGML_TYPE_I32: np.int32}

# For each node's name without its layer, the stage of each time that it occurs in a layer, and the stage's axes.
_STAGES = {
    "hc_init": (("embed",), 3),
    "engram_out": (("engram.streams",), 3),
    "hc_pre": (("mid_pre", "out_pre"), 2),
    "hc_post": (("attn_hc.post", "ffn_hc.post"), 2),
    "hc_comb": (("attn_hc.comb", "ffn_hc.comb"), 3),
    "hc_attn_pre": (("attn_hc.mixed",), 2),
    "attn_norm": (("attn_in",), 2),
    "qr_norm": (("attn.q_latent",), 2),
    "idx_top_k": (("indexer.ids",), 2),
    "attn_derope": (("attn.heads",), 3),
    "attn_out": (("attn_out",), 2),
    "hc_attn_post": (("mid",), 3),
    "hc_ffn_pre": (("ffn_hc.mixed",), 2),
    "ffn_norm": (("ffn_in",), 2),
    "ffn_moe_logits": (("router.logits",), 2),
    "ffn_moe_topk": (("router.ids",), 2),
    "ffn_moe_weights_scaled": (("router.weights",), 3),
    "ffn_out": (("ffn_out",), 2),
    "l_out": (("out",), 3),
    "hc_out": (("head_hc.mixed",), 2),
    "result_norm": (("final_norm",), 2),
    "result_output": (("logits",), 2),
}


class _Node(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation", ctypes.c_int32 * 18),
        ("sources", ctypes.c_void_p * 12),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )

    def value(self, axes: int) -> torch.Tensor:
        """A copy. ggml lists the innermost axis first."""
        sizes, strides = self.sizes[:axes][::-1], self.strides[:axes][::-1]
        extent = 4 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        view = np.ndarray(sizes, _TYPES[self.type], ctypes.string_at(self.data, extent), strides=strides)
        return torch.from_numpy(view.copy())


class _Observer:
    """The evaluation callback. It collects the stages of one step."""

    def __init__(self) -> None:
        self.stages: Stages = {}
        self.callback = _LLAMA.ggml_backend_sched_eval_callback(self._evaluated)

    def _evaluated(self, address: int, is_question: bool, _data: Any) -> bool:
        node = _Node.from_address(address)
        name, _, layer = node.name.decode().partition("-")
        if is_question:
            return name in _STAGES and (not layer or layer.isdecimal())
        leaves, axes = _STAGES[name]
        prefix = f"layers.{layer}." if layer else ""
        [stage, *_] = (prefix + leaf for leaf in leaves if prefix + leaf not in self.stages)
        self.stages[stage] = node.value(axes)
        return True


def capture(job: Job) -> Trace:
    """Converts the checkpoint and traces it."""
    import_module("llama_cpp._logger").set_verbose(False)
    _LLAMA.llama_backend_init()
    network = _LLAMA.llama_model_load_from_file(bytes(convert(job.checkpoint)), _LLAMA.llama_model_default_params())
    observer, recorder = _Observer(), Recorder()
    context = network and _LLAMA.llama_init_from_model(network, _settings(observer, job.model))
    if not context:
        raise RuntimeError(f"llama.cpp did not load {job.model.name}")
    for step, rows in enumerate(job.model.steps()):
        observer.stages = {"step": torch.full((rows.stop - rows.start,), step)}
        _decode(context, job.model, rows)
        for stage, value in _as_in_a_trace(observer.stages, job.model, rows).items():
            recorder.add(stage, value)
    _LLAMA.llama_free(context)
    _LLAMA.llama_model_free(network)

    stages = recorder.stages()
    # ctypes only prints an exception of the callback.
    if short := [name for name, value in stages.items() if len(value) != len(job.model.positions)]:
        raise RuntimeError(f"llama.cpp did not show every token of {short}")
    adaptations = [
        "The KV cache is in float32, and flash attention is off.",
        "YaRN's beta_fast and beta_slow are given as settings of the context. The converter writes them to the GGUF, "
        "but the loader does not read them for this model, and would use 32 and 1.",
        "Image tokens are fed as seeded embeddings, in a batch of their own.",
    ]
    conversions = (
        "indexer.ids has -1 where llama.cpp selects an entry that is not visible yet, and then masks it.",
        "llama.cpp skips Engram for a batch of image tokens, so their engram.streams are the layer's input.",
    )
    return Trace(stages, conversions=conversions, adaptations=adaptations)


def _as_in_a_trace(nodes: Stages, model: TinyModel, rows: slice) -> Stages:
    stages = {name: value[..., 0] if name.endswith("router.weights") else value for name, value in nodes.items()}
    stages["embed"] = nodes["embed"][:, 0]  # Each stream starts as the embedding.
    for layer in model.config["index_source_layer_ids"]:
        visible = (torch.tensor(model.positions[rows]) + 1) // model.config["compress_ratios"][layer]
        ids = nodes[f"layers.{layer}.indexer.ids"]
        stages[f"layers.{layer}.indexer.ids"] = torch.where(ids < visible[:, None], ids, -1)
    if _is_image(model, rows):
        for layer in model.config["engram_layer_ids"]:
            stages[f"layers.{layer}.engram.streams"] = nodes[f"layers.{layer - 1}.out" if layer else "embed"]
    return stages


def _is_image(model: TinyModel, rows: slice) -> bool:
    return set(model.input_ids()[rows].tolist()) == {model.config.get("image_token_id")}


def _settings(observer: _Observer, model: TinyModel) -> Any:
    settings = _LLAMA.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 256
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = _LLAMA.GGML_TYPE_F32
    settings.flash_attn_type = _LLAMA.LLAMA_FLASH_ATTN_TYPE_DISABLED
    yarn = model.config["rope_scaling"]
    settings.yarn_beta_fast, settings.yarn_beta_slow = yarn["beta_fast"], yarn["beta_slow"]
    settings.cb_eval = observer.callback
    return settings


def _decode(context: Any, model: TinyModel, rows: slice) -> None:
    tokens, width = model.input_ids()[rows].tolist(), model.config["hidden_size"]
    is_image = _is_image(model, rows)
    batch = _LLAMA.llama_batch_init(len(tokens), width if is_image else 0, 1)
    batch.n_tokens = len(tokens)
    for row, (token, position) in enumerate(zip(tokens, model.positions[rows], strict=True)):
        batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = position, 1, 0, 1
        if is_image:
            for channel, value in enumerate(Generator(model.recipe.seed, f"image.{position}").bells(width)):
                batch.embd[row * width + channel] = value
        else:
            batch.token[row] = token
    if status := _LLAMA.llama_decode(context, batch):
        raise RuntimeError(f"llama_decode returned {status}")
    _LLAMA.llama_batch_free(batch)
