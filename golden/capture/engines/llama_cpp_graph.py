"""llama.cpp's library, unmodified, on a GGUF in float32."""

from typing import Any

import torch

from dsconform.capture.llama_cpp_library import LLAMA, Model
from dsconform.capture.llama_cpp_stages import Observer, Table
from engines import Job
from engines.llama_cpp_conversion import convert
from generator import Generator
from recording import Recorder, Stages
from tiny_model import TinyModel
from traces import Trace

_FINER: Table = {"ffn_moe_weights_scaled": (("router.weights",), 3)}
_FINER_IN_V41: Table = _FINER | {
    "hc_post": (("attn_hc.post", "ffn_hc.post"), 2),
    "hc_comb": (("attn_hc.comb", "ffn_hc.comb"), 3),
    "hc_attn_pre": (("attn_hc.mixed",), 2),
    "hc_attn_post": (("mid",), 3),
    "hc_ffn_pre": (("ffn_hc.mixed",), 2),
    "hc_out": (("head_hc.mixed",), 2),
}
_IN_V41S_ATTENTION = ("attn.q_latent", "attn.heads")
"""Goldens keep no other stage within attention: they are embedded, and float32 hides no fault between those."""


def capture(job: Job) -> Trace:
    """Converts the checkpoint and traces it."""
    model, config = job.model, job.model.config
    loaded = Model(convert(job.checkpoint))
    observer, recorder = Observer(loaded, _FINER_IN_V41 if loaded.architecture == "deepseek41" else _FINER), Recorder()
    with loaded.running(_settings(model), observer.watch) as context:
        for step, rows in enumerate(model.steps()):
            inputs = _image(model, rows) if _is_image(model, rows) else model.input_ids()[rows].tolist()
            context.decode(inputs, model.positions[rows])
            kept = _IN_V41S_ATTENTION if loaded.architecture == "deepseek41" else ()
            nodes = observer.take(model.positions[rows])
            nodes = {name: value for name, value in nodes.items() if ".attn." not in name or name.endswith(kept)}
            stages = _as_in_a_trace(nodes, model, rows)
            for stage, value in (stages | {"step": torch.full((len(inputs),), step)}).items():
                recorder.add(stage, value)

    adaptations = ["The KV cache is in float32, and flash attention is off."]
    conversions = []
    if config["rope_scaling"]:
        adaptations.append(
            "YaRN's beta_fast and beta_slow are given as settings of the context. The converter writes them to the "
            "GGUF, but the loader does not read them, and would use 32 and 1."
        )
    if "index_topk" in config:
        conversions.append("indexer.ids has -1 where llama.cpp selects an entry that is not visible yet, and masks it.")
    if "image_token_id" in config:
        adaptations.append("Image tokens are fed as seeded embeddings, in a batch of their own.")
        conversions.append("llama.cpp skips Engram for image tokens, so their engram.streams are the layer's input.")
    return Trace(recorder.stages(), conversions=tuple(conversions), adaptations=adaptations, cache_dtype="float32")


def _as_in_a_trace(nodes: Stages, model: TinyModel, rows: slice) -> Stages:
    stages = {name: value[..., 0] if name.endswith("router.weights") else value for name, value in nodes.items()}
    for layer in model.config["engram_layer_ids"] if _is_image(model, rows) else ():
        stages[f"layers.{layer}.engram.streams"] = nodes[f"layers.{layer - 1}.out"]
    return stages


def _is_image(model: TinyModel, rows: slice) -> bool:
    return set(model.input_ids()[rows].tolist()) == {model.config.get("image_token_id")}


def _image(model: TinyModel, rows: slice) -> torch.Tensor:
    generators = (Generator(model.recipe.seed, f"image.{position}") for position in model.positions[rows])
    return torch.stack([torch.from_numpy(generator.bells(model.config["hidden_size"])) for generator in generators])


def _settings(model: TinyModel) -> Any:
    settings = LLAMA.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 256
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = LLAMA.GGML_TYPE_F32
    settings.flash_attn_type = LLAMA.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if yarn := model.config["rope_scaling"]:
        settings.yarn_beta_fast, settings.yarn_beta_slow = yarn["beta_fast"], yarn["beta_slow"]
    return settings
