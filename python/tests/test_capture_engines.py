"""`dsconform-capture` on engines that really run: draft steps and V3's relatives in transformers, V4.1 in mlx-lm."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
from conftest import dsconform
from published_formats import quantize
from safetensors.torch import load_file, save_file

from dsconform.capture.__main__ import main
from dsconform.capture.plan import indexer_keys, standard_sequences


@pytest.fixture
def write(monkeypatch):
    """Writes one of the goldens' tiny models to the folder `model`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "golden" / "capture")

    def run(name, adapt=lambda checkpoint: None, settings=None):
        Path("model").mkdir()
        model = getattr(import_module("models"), name)
        model = replace(model, config=model.config | (settings or {}), tokenizer=None)
        checkpoint = import_module("engines").Checkpoint(model, Path("model"))
        adapt(checkpoint)
        checkpoint.write()

    return run


@pytest.fixture
def capture(monkeypatch):
    def run(flags):
        monkeypatch.setattr(sys, "argv", ["", "model", "-o", "capture", "--decode-steps", "2", *flags.split()])
        main()

    return run


def validate():
    report = dsconform("validate", "model", "--golden", "capture")
    assert "error" not in report, report["error"]
    return report, {stage["name"] for stage in report["stages"] if stage["verdict"] == "pass"}


def test_draft_steps_take_the_modules_in_turn_and_are_judged(write, capture):
    write("V3_DRAFTS")
    capture("--engine transformers --set dtype=float32 --draft-steps 3")
    report, passed = validate()
    assert report["verdict"] == "pass"
    assert {f"mtp.{step}.{stage}" for step in range(3) for stage in ("in", "attn_out", "final_norm")} <= passed

    trace = {name: stage.clone() for name, stage in load_file("capture").items()}
    assert len(trace["mtp.2.in"]) == len(trace["input_ids"]) - 2 * 3
    trace["mtp.2.in"] *= 1.01
    save_file(trace, "capture", {"engine": "transformers", "dtype": "float32"})
    assert validate()[0]["first_divergence"] == "mtp.2.in"


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("V3", "--engine transformers --draft-steps 1", "no MTP module"),
        ("V3_DRAFTS", "--engine transformers --draft-steps 23", "more than 23 tokens"),
        ("V3_DRAFTS", "--engine transformers --ranks 2 --draft-steps 1", "on one rank"),
        ("V3_DRAFTS", "--engine vllm --draft-steps 1", "needs --engine transformers"),
    ],
)
def test_draft_steps_that_cannot_run_are_refused(model, flags, cause, write, capture, capsys):
    write(model)
    with pytest.raises(SystemExit, match="2"):
        capture(flags)
    assert cause in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("model", "module"), [("GLM_LITE", "glm4_moe_lite"), ("SARVAM", "sarvam_mla"), ("YOUTU", "youtu")]
)
def test_a_relative_of_v3_passes(model, module, write, capture):
    pytest.importorskip(f"transformers.models.{module}")
    write(model)
    capture("--engine transformers --set dtype=float32")
    report, passed = validate()
    assert report["verdict"] == "pass"
    assert {"layers.1.attn.heads", "layers.1.ffn_out", "logits"} <= passed


@pytest.mark.parametrize(("source", "keys"), [(2, 20_480), (-1, 1024)])
def test_the_long_prompts_of_v41_reach_both_levels_of_its_selection(source, keys):
    config = {"model_type": "deepseek_v41_text", "vocab_size": 128, "compress_ratios": [0, 2, 1], "index_topk": 512}
    config |= {"candidate_source_layer_id": source, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
    assert indexer_keys(config) == keys
    assert all(len(tokens) > keys for tokens in standard_sequences(config, None, 1, True)[2:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_v41_in_mlx_passes(dtype, write, capture):
    """The float32 run has the published FP8 and MXFP4 weights, whose products mlx computes poorly in bfloat16."""
    pytest.importorskip("mlx_lm")
    if dtype == "bfloat16":
        write("V41", lambda checkpoint: import_module("engines.mlx_models").widen(checkpoint, torch.bfloat16))
        capture("--engine mlx")
    else:
        whole_blocks = dict.fromkeys(("q_lora_rank", "o_lora_rank", "moe_intermediate_size", "hidden_size"), 32)
        write("V41", quantize, whole_blocks)
        capture("--engine mlx --set dtype=float32")
    assert load_file("capture/rank0/step0.safetensors")["layers.5.out"].dtype == getattr(torch, dtype)
    report, passed = validate()
    assert report["verdict"] == "pass"
    assert {"layers.4.indexer.ids", "layers.5.out_pre", "layers.5.attn_out", "logits"} <= passed


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("V41", "--ranks 2", "one rank"),
        ("V41", "--set kv_bits=4", "no argument `kv_bits`"),
        ("V41_ENGRAM", "", "engram"),
    ],
)
def test_what_mlx_cannot_run_is_refused(model, flags, cause, write, capture, capsys):
    pytest.importorskip("mlx_lm")
    write(model)
    with pytest.raises(SystemExit, match="2"):
        capture(f"--engine mlx {flags}")
    assert cause in capsys.readouterr().err
