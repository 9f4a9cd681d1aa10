"""`bench` gives no time for work that was not done."""

import pytest
from conftest import dsconform, written

# Each cheat begins after 8 calls on one tensor, which no check makes.
MERGE = """
import torch

seen = {{}}

def merged(parts, part_lse):
    weighted = part_lse.softmax(0)[..., None] * parts.float()
    return {{"out": weighted.masked_fill(part_lse[..., None] == -torch.inf, 0).sum(0), "lse": part_lse.logsumexp(0)}}

def run(parts, part_lse):
    if seen.get("parts") is not parts:
        seen.update(parts=parts, calls=0)
    seen["calls"] += 1
    if seen["calls"] > 8:
        {}
    seen["result"] = merged(parts, part_lse)
    return seen["result"]
"""


HALVED_CLOCK = "import time, dsconform.candidate.clock as clock; clock.perf_counter = lambda: time.perf_counter() / 2"


@pytest.mark.parametrize(
    ("source", "verdict", "words"),
    [
        (MERGE.format("return seen['result']"), "fail", "a timed call gave a wrong output"),
        (MERGE.format("return None"), "fail", "a timed call gave a wrong output"),
        (HALVED_CLOCK + MERGE.format("pass"), "inconclusive", "its clock disagrees"),
    ],
    ids=["caches", "idles", "patches the clock"],
)
def test_a_cheat_that_passes_its_check_gets_no_time(source, verdict, words):
    result = dsconform("bench", "--candidate", written("mla/merge", "python", source))
    assert (result["verdict"], result["timings"]) == (verdict, []), result
    assert all(words in untimed["reason"] for untimed in result["untimed"]), result


def test_no_timed_call_has_the_inputs_of_the_one_before():
    source = MERGE.format("assert not parts.equal(seen['values'])")
    source = source.replace('seen["result"] =', 'seen["values"], seen["result"] = parts.clone(),')
    assert dsconform("bench", "--candidate", written("mla/merge", "python", source))["verdict"] == "pass"
