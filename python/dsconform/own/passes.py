"""Writes the exact pass and the replicas of one call for the judge. `conformance/src/passes/file.rs` has the format."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from dsconform.own import UnusableError, expectations, tensor_file
from dsconform.own.lanes import REACH
from dsconform.own.near_ties import Search
from dsconform.own.reference import Reference, Run
from dsconform.own.shared_ties import contradictions

_FORMAT = "dsconform-passes-1"
_MOST_BYTES = 6 << 30


def replicas_for(exact: Run) -> int:
    """The most that fit in memory."""
    for replicas in sorted(REACH, reverse=True):
        if (replicas + 1) * exact.lane_bytes <= _MOST_BYTES:
            return replicas
    raise UnusableError(
        f"the reference holds {exact.lane_bytes >> 20} MiB at once in float64, so its replicas would pass the limit "
        f"of {_MOST_BYTES >> 30} GiB; use a smaller case, or compute it in slices"
    )


def write(path: Path, reference: Reference, exact: Run, got: Mapping[str, Tensor], seed: int) -> None:
    """`got` has the kernel's outputs that are to be judged, with the shapes and types of those in `exact`."""
    search = Search(reference, got, exact, replicas_for(exact), seed)
    run, undetermined = search.run, search.undetermined
    tensors: dict[str, Tensor] = {}
    outputs, selections = [], []
    for name, values in got.items():
        output = run.outputs[name]
        if output.stored.shape != values.shape:
            raise UnusableError(f"the shape of `{name}` depends on how a near-tie is resolved")
        rules = expectations.rules(output, values, run.has_escapes).masked_fill(
            search.unsettled[name], expectations.UNJUDGED
        )
        stored = expectations.expected(output, values)
        for other in got.keys() - {name}:
            if found := contradictions(run.outputs[other], got[other], output, values):
                stored = stored.double().where(~found[0], found[1]).to(stored.dtype) if found[0].any() else stored
        parts = {"got": values, "stored": stored, "rule": rules}
        if output.errors is not None and (rules == expectations.BUDGET).any():
            parts |= {"exact": output.exact, "errors": output.errors}
        if expectations.is_mostly_leeway(output):
            undetermined = f"rounding alone decides most of the reference's `{name}`, so almost any output would pass"
        tensors |= {f"{part}.{name}": own for part, own in parts.items()}
        roundings, is_mostly_exact = list(map(str, output.roundings)), expectations.is_mostly_exact(output, rules)
        outputs.append({"name": name, "roundings": roundings, "is_mostly_exact": is_mostly_exact})
    for number in sorted(search.asked.keys() & range(len(run.selections))):
        selection = run.selections[number]
        name = search.shown.get(number, f"{selection.name}#{number}")
        parts = {"ids": search.claimed(number), "scores": selection.scores, "score_errors": selection.errors}
        tensors |= {f"{part}.{name}": own for part, own in parts.items()}
        selections.append({"name": name, "is_ordered": selection.is_ordered})
    doubt = "a near-tie decides which elements the reference indexes; use `where`" if run.has_lost_ties else None
    contents = {"outputs": outputs, "selections": selections, "undetermined": undetermined, "doubt": doubt}
    tensor_file.write(path, tensors, {"format": _FORMAT, "contents": json.dumps(contents)})
