"""`dsconform-capture` on stand-ins for vLLM and SGLang."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import stand_in_sglang
import stand_in_vllm
import stand_in_vllm_v4
import torch
from conftest import dsconform
from safetensors import safe_open
from safetensors.torch import load_file
from stand_in_model import V4_CONFIG, Truth, schedule

from dsconform.capture.__main__ import main
from dsconform.capture.plan import Plan, indexer_keys, long_chunk, standard_sequences
from dsconform.capture.selections import from_slots

STAND_INS = {"vllm": stand_in_vllm, "sglang": stand_in_sglang}
COLUMNS = {"input_ids", "positions", "sequence_ids", "step", "logit_rows"}


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return Truth(tmp_path_factory.mktemp("truth"))


@pytest.fixture
def capture(truth, monkeypatch):
    """Runs the command, whose output is the folder `capture`."""

    def run(engine, flags="", **behaviour):
        for name, module in STAND_INS[engine].modules(truth, **behaviour).items():
            monkeypatch.setitem(sys.modules, name, module)
        sys.modules.pop(f"dsconform.capture.in_{engine}", None)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: stand_in_sglang.RANKS.local.rank)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: stand_in_sglang.RANKS.count)
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        monkeypatch.setattr(sys, "argv", ["", str(truth.model), "--engine", engine, "-o", "capture", *flags.split()])
        main()

    return run


def metadata():
    with safe_open("capture/rank0/step0.safetensors", "pt") as step:
        return step.metadata()


def assert_holds_the_truth(truth, absent=(), dtype=torch.float32):
    assert "error" not in dsconform("import", "capture", "-o", "trace.safetensors")
    trace = load_file("trace.safetensors")
    assert trace.keys() - COLUMNS == {name for name in truth.stages[0].keys() - COLUMNS if not name.endswith(absent)}
    tokens = list(zip(trace["sequence_ids"].tolist(), trace["positions"][:, None].tolist(), strict=True))
    for name in trace.keys() - COLUMNS:
        expected = truth.rows(name, [tokens[row] for row in trace["logit_rows"]] if name == "logits" else tokens)
        if expected.is_floating_point():
            # A stand-in rounds a value up to four times.
            limit = 4 * torch.finfo(dtype).eps * expected.abs().max()
            assert (trace[name] - expected).abs().max() <= limit, name
        else:
            assert torch.equal(trace[name].sort().values.long(), expected.sort().values.long()), name


@pytest.mark.parametrize("engine", STAND_INS)
def test_a_sound_engine_passes_on_two_ranks(engine, capture, truth):
    capture(engine, "--ranks 2")
    # The values are transformers', whose indexer is not quantised.
    report = dsconform("validate", truth.model, "--golden", "capture", "--profile", "transformers")
    assert report["verdict"] == "pass"
    assert {"layers.1.indexer.ids", "layers.1.ffn_in", "layers.0.out"} <= {stage["name"] for stage in report["stages"]}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("layer", "engine"),
    [(stand_in_vllm.DeepseekV32DecoderLayer, "vllm-dsa"), (stand_in_vllm.DeepseekV2DecoderLayer, "vllm")],
)
def test_vllm_gives_every_stage_of_a_long_plan_at_its_true_scale(layer, engine, ranks, capture, truth):
    capture("vllm", f"--ranks {ranks} --set dtype=float16", layer=layer)
    assert_holds_the_truth(truth, dtype=torch.float16)
    assert metadata()["engine"] == engine


@pytest.mark.parametrize(("transform", "page"), [("PAGED", 64), ("RAGGED", 128), ("NONE", 1)])
def test_sglang_gives_the_indexers_ids_as_positions(transform, page, capture, truth):
    capture("sglang", "--long --ranks 2", transform=transform, page=page)
    assert_holds_the_truth(truth, absent=("ffn_out",))


def test_a_slot_of_another_sequence_is_no_key():
    teacher = SimpleNamespace(last_rows=[0, 1], positions=[2, 1])
    slots = torch.tensor([[9, 4, 7], [7, 20, 0]])
    assert from_slots(slots, torch.tensor([[9, 7, 4], [21, 20, 0]]), teacher).tolist() == [[0, 2, 1], [-1, 1, -1]]


def test_a_stage_that_only_some_steps_show_is_left_out(capture, truth):
    capture("sglang", shows_decode_routing=False)
    assert_holds_the_truth(truth, absent=("ffn_out", "router.ids"))


@pytest.mark.parametrize("page", [1, 64, 128])
@pytest.mark.parametrize(("model_type", "top_k"), [("deepseek_v32", 6), ("deepseek_v32", 2048), ("deepseek_v4", 512)])
def test_the_long_prompts_share_a_step_and_the_second_is_chunked(model_type, top_k, page):
    config = {"vocab_size": 128, "model_type": model_type, "index_topk": top_k}
    keys = indexer_keys(config)
    plan = Plan(standard_sequences(config, None, 16, True), long_chunk(keys), 16, keys)
    prompts = [plan.prompt(index) for index in plan.rounds()[-1]]
    (shared, _), (rest, _) = schedule(SimpleNamespace(sequence_of=len), prompts, 1, plan.chunk, page)
    assert [len(positions) > keys for _, positions in shared] == [True, True]
    assert len(rest[0][1]) > 1


@pytest.mark.parametrize(
    ("engine", "flags", "behaviour", "declared"),
    [
        ("vllm", "--set kv_cache_dtype=fp8", {}, "fp8_per_tensor"),
        ("vllm", "--set kv_cache_dtype=fp8_ds_mla", {}, "fp8"),
        ("vllm", "--set kv_cache_dtype=float16", {}, "float16"),
        ("sglang", "", {"pool": SimpleNamespace(dtype=torch.float8_e4m3fn)}, "fp8_per_tensor"),
        ("sglang", "", {"pool": SimpleNamespace(dtype=torch.float8_e4m3fn, dsa_kv_cache_store_fp8=True)}, "fp8"),
        ("sglang", "", {"pool": SimpleNamespace(dtype=torch.bfloat16)}, "bfloat16"),
    ],
)
def test_the_kv_cache_is_declared_as_the_engine_holds_it(engine, flags, behaviour, declared, capture):
    capture(engine, f"--decode-steps 1 {flags}", **behaviour)
    assert metadata()["cache_dtype"] == declared


class BypassedAttention(stand_in_vllm.DeepseekV32DecoderLayer):
    def forward(self, positions, hidden_states, step):
        return hidden_states, hidden_states


@pytest.mark.parametrize(
    ("engine", "flags", "behaviour", "cause"),
    [
        ("vllm", "--long", {"batches": False}, "never put two prompts"),
        ("sglang", "--long", {"batches": False}, "never put two prompts"),
        ("vllm", "--long --set max_num_batched_tokens=32", {}, "never put two prompts"),
        ("vllm", "--long --chunk 32", {}, "cannot share a step; use 512"),
        ("sglang", "--no-long --chunk 32", {}, "whole pages"),
        ("vllm", "", {"layer": BypassedAttention}, "bypassed the hook"),
        ("vllm", "--set enforce_eager=False", {}, "`enforce_eager=False` cannot be captured"),
        ("sglang", "--ranks 2 --set tp_size=1", {}, "needs `tp_size=2`"),
        ("vllm", "--set data_parallel_size=2", {}, "only tensor parallelism"),
        ("sglang", "--set pp_size=2", {}, "only tensor parallelism"),
        ("vllm", "--set kv_cache_dtype=fp8_per_token_head", {}, "cannot declare"),
    ],
)
def test_a_capture_that_would_not_test_what_was_asked_is_refused(engine, flags, behaviour, cause, capture, capsys):
    with pytest.raises(SystemExit, match="2"):
        capture(engine, flags, **behaviour)
    assert cause in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_steps_that_ran_no_hook_are_noticed(capture, capsys, monkeypatch):
    """A CUDA graph replays the decode steps so."""

    def prefill_only(*arguments):
        return (step for step in schedule(*arguments) if step[1])

    monkeypatch.setattr(stand_in_sglang, "schedule", prefill_only)
    with pytest.raises(SystemExit, match="2"):
        capture("sglang")
    assert "saw 638 of the 702 planned tokens" in capsys.readouterr().err


class TestV4:
    @pytest.fixture(scope="class")
    @classmethod
    def truth(cls, tmp_path_factory):
        return Truth(tmp_path_factory.mktemp("truth"), V4_CONFIG)

    @pytest.mark.parametrize(
        ("layer", "ranks", "absent"),
        [
            (stand_in_vllm_v4.FusedLayer, 1, ()),
            (stand_in_vllm_v4.ShardedLayer, 2, ()),
            (stand_in_vllm_v4.UnfusedLayer, 2, ("mid", "ffn_hc.post", "ffn_hc.comb")),
        ],
    )
    def test_vllm_gives_every_stage(self, layer, ranks, absent, capture, truth):
        capture("vllm", f"--ranks {ranks}", layer=layer, network=stand_in_vllm_v4.Network)
        assert_holds_the_truth(truth, absent)
        report = dsconform("validate", truth.model, "--golden", "capture", "--profile", "transformers")
        assert report["verdict"] == "pass"

    def test_a_model_whose_stages_are_unknown_is_refused(self, capture, truth, capsys, monkeypatch):
        monkeypatch.setitem(truth.settings, "model_type", "deepseek_v41")
        with pytest.raises(SystemExit, match="2"):
            capture("vllm", layer=stand_in_vllm_v4.FusedLayer, network=stand_in_vllm_v4.Network)
        assert "are not known" in capsys.readouterr().err
