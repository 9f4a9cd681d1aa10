"""Answers the harness's requests with a user's `reference` and `inputs`."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dsconform.candidate.channel import Message
from dsconform.candidate.function import load_module
from dsconform.own import UnusableError, cases, passes, tensor_file
from dsconform.own.error_model import ErrorModel
from dsconform.own.on_cpu import OnCpu, plain_torch
from dsconform.own.reference import Reference, parameters_of


def _load(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    with OnCpu():
        function = operator.attrgetter(attribute)(load_module(source))
    is_module_class = isinstance(function, type) and issubclass(function, torch.nn.Module)
    return function() if is_module_class else function


class Server:
    def __init__(self, reference: str, inputs: str, returns: Sequence[str]) -> None:
        self._function, self._inputs, self._returns = _load(reference), _load(inputs), returns

    def answer(self, request: Message) -> Message:
        with plain_torch():
            return self._cases(request) if request["type"] == "cases" else self._passes(request)

    def _reference(self, case: cases.Case, model: ErrorModel) -> Reference:
        return Reference(self._function, *case.arguments_for(self._function), case.tensors, self._returns, model)

    def _cases(self, request: Message) -> Message:
        drawn = cases.drawn(self._inputs, request["seed"])
        names = list(dict.fromkeys(name for case in drawn for name in case.names))
        for own in parameters_of(self._function) or ():
            is_needed = own.default is own.empty and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)
            if is_needed and own.name not in names:
                raise UnusableError(f"the reference takes `{own.name}`, and `inputs` yields only {', '.join(names)}")
        files, unknown, has_escapes = [], set(), False
        for index, case in enumerate(drawn):
            if request["indices"] is not None and index not in request["indices"]:
                continue
            files.append(Path(request["folder"], f"case-{index}"))
            try:
                exact = self._reference(case, ErrorModel()).survey()
                passes.replicas_for(exact)
                case.write(files[-1], exact)
            except Exception as error:
                raise UnusableError(f"on the case `{case.label}`") from error
            unknown |= exact.unknown_operators
            has_escapes |= exact.has_escapes
        notes = []
        if unknown:
            notes.append(
                f"The reference's `{'`, `'.join(sorted(unknown))}` got the error of a sum along the last axis."
            )
        if has_escapes:
            notes.append(
                "The reference turns a computed float into a Python number, whose error the budget leaves out."
            )
        return {"files": list(map(str, files)), "names": names, "notes": notes}

    def _passes(self, request: Message) -> Message:
        files, allowances = {key: Path(own) for key, own in request["files"].items()}, request["allowances"]
        sums, is_tf32 = allowances["sums"], allowances.get("operands") == "tf32"
        model = ErrorModel(sums is not None or is_tf32, sums == "fp8_tensor_cores", is_tf32)
        reference = self._reference(cases.Case.read(files["call"]), model)
        exact = reference.run()
        got = {key.partition(".")[2]: own for key, own in tensor_file.read(files["got"])[0].items()}
        layouts = {name: (own.stored.dtype, own.stored.shape) for name, own in exact.outputs.items()}
        if layouts != {name: (own.dtype, own.shape) for name, own in got.items()}:
            raise UnusableError(f"the call does not have the outputs that the reference gives, which are {layouts}")
        judged = {name: got[name] for name in exact.outputs if name not in allowances["omits"]}
        passes.write(files["passes"], reference, exact, judged, request["seed"])
        return {}
