"""Gates kernels from pytest."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dsconform.program import find_program

__all__ = ["Case", "Inconclusive", "Report", "assert_close", "assert_conforms", "check"]

Verdict = Literal["pass", "fail", "inconclusive"]
StrPath = str | os.PathLike[str]

_FAILURES_SHOWN = 5


class Inconclusive(AssertionError):
    """There is no verdict, as when the reference is random or almost any output would pass. It fails the test too."""


@dataclass(frozen=True)
class Case:
    """One case that ran."""

    name: str
    verdict: Verdict
    faults: tuple[str, ...]
    """The ids of the known faults that explain its failure, best first."""
    details: str
    """Why it did not pass, and the command that replays it."""


@dataclass(frozen=True)
class Report:
    """What `dsconform check` found."""

    verdict: Verdict
    cases: tuple[Case, ...]
    skipped: dict[str, str]
    """The reason for each case that the candidate does not support."""
    remarks: tuple[str, ...]
    """Notes and problems of the whole run, or why nothing could run."""

    def __str__(self) -> str:
        troubled = [case for case in self.cases if case.verdict != "pass"]
        tally = f"{len(self.cases) - len(troubled)} of {len(self.cases)} cases passed, {len(self.skipped)} skipped"
        shown = [f"{case.name}\n{case.details}" for case in troubled[:_FAILURES_SHOWN]]
        return "\n".join([f"{self.verdict}: {tally}", *shown, *self.remarks])


def _case(record: dict[str, Any]) -> Case:
    breach, diagnosis = record.get("breach"), record.get("diagnosis", [])
    lines = [
        record.get("message"),
        breach
        and "{stage}{element}: expected {expected}, got {got}; {test}: {error}, budget {budget}".format(**breach),
        *("diagnosis: {fault}. {summary}".format(**fit) for fit in diagnosis),
        record.get("description"),
        record.get("replay") and f"replay: {record['replay']}",
    ]
    details = "\n".join(f"    {line}" for text in lines if text for line in text.splitlines())
    return Case(record["name"], record["verdict"], tuple(fit["fault"] for fit in diagnosis), details)


def _run(*arguments: StrPath) -> Any:
    """What the program prints as JSON."""
    command = [find_program(), "--json", *arguments]
    variables = {"DSCONFORM_PYTHON": sys.executable, **os.environ}
    finished = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False)
    if finished.returncode not in (0, 1, 2):
        raise subprocess.CalledProcessError(finished.returncode, command)
    return json.loads(finished.stdout)


def check(candidate: StrPath, *filters: str, flags: Sequence[StrPath] = ()) -> Report:
    """Runs `dsconform check --candidate` with this Python."""
    result = _run("check", *filters, "--candidate", candidate, *flags)
    return Report(
        result["verdict"],
        tuple(map(_case, result.get("cases", []))),
        {case["name"]: case["reason"] for case in result.get("skipped", [])},
        (*result.get("notes", []), *result.get("problems", []), *filter(None, [result.get("error")])),
    )


def assert_conforms(candidate: StrPath, *filters: str, flags: Sequence[StrPath] = ()) -> Report:
    """The same, and fails the test unless the verdict is a pass. A run without a verdict fails it too."""
    __tracebackhide__ = True
    report = check(candidate, *filters, flags=flags)
    if report.verdict != "pass":
        raise AssertionError(str(report))
    return report


def assert_close(got: Any, reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Fails the test unless `got` is `reference(*args, **kwargs)`, within the error that rounding can cause.

    `reference` is plain PyTorch, and the types that it computes in say where a kernel may round. `got` is a tensor, a
    tuple or a dict, as its result is. All tensors are copied to the CPU, so the arguments stay as they are.
    """
    __tracebackhide__ = True
    # The other functions need no torch in this process.
    import torch

    from dsconform.own import UnusableError, passes
    from dsconform.own.on_cpu import plain_torch
    from dsconform.own.pairing import paired
    from dsconform.own.reference import Reference

    with tempfile.TemporaryDirectory(prefix="dsconform-") as folder:
        path = Path(folder, "passes.safetensors")
        try:
            with plain_torch(), torch.random.fork_rng(devices=[]):
                call = Reference(reference, args, kwargs)
                exact = call.survey()
                passes.write(path, call, exact, paired(got, exact), seed=0)
        except UnusableError as error:
            raise Inconclusive(str(error)) from None
        result = _run("judge", path)
    if result["verdict"] != "pass":
        failure = AssertionError if result["verdict"] == "fail" else Inconclusive
        raise failure(result.get("message") or result["error"])
