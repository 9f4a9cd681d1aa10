"""Holds what a serving engine's scheduler did to what the plan asked of it, from the files that the workers wrote."""

from itertools import groupby
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dsconform.capture.plan import CaptureError, Plan, long_chunk

_Piece = tuple[int, list[int]]
"""A sequence, and its positions in one step."""


def audit(folder: Path, plan: Plan) -> None:
    """Refuses a capture that could pass without having tested what was planned."""
    steps = [_pieces(path) for path in folder.glob("rank0/step*.safetensors")]
    captured = sum(len(positions) for pieces in steps for _, positions in pieces)
    if captured != plan.tokens:
        raise CaptureError(f"the hooks saw {captured} of the {plan.tokens} planned tokens")
    keys = plan.indexer_keys
    if keys is not None and all(_long_prefills(pieces, plan, keys) < 2 for pieces in steps):
        raise CaptureError(
            f"the scheduler never put two prompts with more than {keys} keys each in one prefill step, which --long "
            f"is to test; allow it {long_chunk(keys)} tokens and two sequences in a step"
        )
    _drop_partial_stages(sorted(folder.glob("rank*/step*.safetensors")))


def _pieces(path: Path) -> list[_Piece]:
    with safe_open(path, "pt") as step:
        rows = zip(step.get_tensor("sequence_ids").tolist(), step.get_tensor("positions").tolist(), strict=True)
    return [(owner, [position for _, position in run]) for owner, run in groupby(rows, key=lambda row: row[0])]


def _long_prefills(pieces: list[_Piece], plan: Plan, keys: int) -> int:
    """A piece of one token does not count, because engines give it to their decode kernels."""
    return sum(len(positions) > 1 and keys <= positions[-1] < len(plan.prompt(owner)) for owner, positions in pieces)


def _drop_partial_stages(paths: list[Path]) -> None:
    """Engines pick kernels by batch size, and some show no ids or heads. `validate` recomputes a stage that is gone."""
    names = {}
    for path in paths:
        with safe_open(path, "pt") as step:
            names[path] = set(step.keys()) - {"logits"}
    everywhere = set.intersection(*names.values())
    for path in paths:
        if partial := names[path] - everywhere:
            with safe_open(path, "pt") as step:
                metadata = step.metadata()
            kept = {name: tensor.clone() for name, tensor in load_file(path).items() if name not in partial}
            save_file(kept, path, metadata)
