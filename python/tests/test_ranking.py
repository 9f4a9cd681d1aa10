"""The rule and the tally of `estimate/evaluation/rank.py`, on made-up rows."""

import importlib
from pathlib import Path

import pytest

SGLANG, VLLM = "sglang-0.5.14", "vllm-0.24.0"


@pytest.fixture
def rank(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "estimate/evaluation")
    return importlib.import_module("rank")


def row(rank, release, seconds, tokens=64, experts=8, min_bytes=1 << 30):
    shape = {"tokens": tokens, "hidden": 4096, "width": 4096, "experts": experts, "topk": 2}
    return rank.Row("moe-bf16", "h100", release, shape, seconds, min_bytes, 0)


def ranked(rank, winner, loser, *estimates):
    rows = row(rank, winner, 1.0), row(rank, loser, 2.0)
    results = [
        rank.Skipped(own, "it faults") if seconds is None else rank.Estimated(own, [{"seconds": seconds}])
        for own, seconds in zip(rows, estimates, strict=True)
    ]
    return rank.Ranked(rank.Pair(*rows), tuple(results))


@pytest.mark.parametrize(
    ("sglang_seconds", "shape", "winners"),
    [
        (1.3, {}, [VLLM]),
        (0.8, {}, [SGLANG]),
        (1.19, {}, []),
        (1.3, {"min_bytes": 100 << 20}, []),  # The router could decide.
        (1.3, {"tokens": 8192}, []),  # The activation and the sum could.
        (1.3, {"experts": 512}, []),  # The collectors route differently.
    ],
)
def test_a_pair_is_one_problem_whose_gemms_are_far_apart(rank, monkeypatch, sglang_seconds, shape, winners):
    seconds = {SGLANG: [sglang_seconds], VLLM: [1.0]}

    def table(_data, _card, release, _models):
        return [row(rank, release, own, **shape) for own in seconds.get(release, [])]

    monkeypatch.setattr("pairs.triton_moe_rows", table)
    assert [pair.faster.release for pair in rank.chosen_pairs(Path())] == winners


def test_a_tie_is_wrong_and_a_skip_has_its_reason(rank):
    orders = [ranked(rank, VLLM, SGLANG, 1.0, slower).order for slower in (1.1, 1.0, 0.9, None)]
    assert orders == ["right", "wrong", "wrong", f"skipped: {SGLANG}: it faults"]


def test_the_baseline_picks_the_release_that_wins_most(rank, capsys):
    wrong = ranked(rank, VLLM, SGLANG, 1.01, 1.0)
    rank.print_shares([wrong, wrong, ranked(rank, VLLM, SGLANG, 1.0, 2.0), ranked(rank, SGLANG, VLLM, 1.0, 2.0)])
    shares = {line[:48].strip(): line[48:].split() for line in capsys.readouterr().out.splitlines()}
    assert shares["all"] == ["4", "1", "2", "50.0%", "3", "75.0%"]
    assert shares["estimates within 5%"] == ["2", "1", "0", "0.0%", "2", "100.0%"]
