"""Writes a case as a folder that `dsconform ptx run` and the tests read."""

import json
import re
from pathlib import Path

from oracle.arrays import F32, F64, Array, roundoff, save
from oracle.case import Case, Compiled, Json, Output, Scratch, TensorMap


def write_launch(compiled: Compiled, inputs: dict[str, Array], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.ptx").write_text(_stripped(compiled.ptx))
    _write_json({"format": "dsconform-launch-1", "ptx": "kernel.ptx"} | compiled.launch, folder / "launch.json")
    save(inputs, folder / "inputs.safetensors")


def write_case(case: Case, folder: Path) -> None:
    compiled = case.kernel.compile(case.arguments)
    inputs, outputs = _buffers(case)
    write_launch(compiled, inputs, folder)
    check: Json = {"format": "dsconform-corpus-1", "compiler": compiled.compiler, "layouts": compiled.layouts}
    if case.fault:
        check["fault"] = {key: value for key, value in vars(case.fault).items() if value or key != "source"}
    else:
        stored = {name: _stored(output) for name, output in outputs.items()}
        save({name: answer for name, (answer, _) in stored.items()}, folder / "expected.safetensors")
        check["bounds"] = {name: bound for name, (_, bound) in stored.items()}
    _write_json(check, folder / "check.json")


def _buffers(case: Case) -> tuple[dict[str, Array], dict[str, Output]]:
    inputs, outputs = {}, {}
    for name, argument in case.arguments.items():
        buffer = argument.buffer if isinstance(argument, TensorMap) else argument
        if isinstance(buffer, Output):
            outputs[name] = buffer
            if buffer.initial is not None:
                inputs[name] = buffer.initial
        elif not isinstance(buffer, int | float | Scratch):
            inputs[name] = buffer
    return inputs, outputs


def _stored(output: Output) -> tuple[Array, Json]:
    """An exact answer is kept in the output's type. Others are kept in float32, whose rounding joins the bound."""
    if output.absolute == output.relative == 0:
        return output.answer.astype(output.dtype), {"absolute": 0, "relative": 0}
    dtype = F64 if output.dtype == F64 else F32
    bound = {"absolute": output.absolute, "relative": output.relative + roundoff(dtype)}
    return output.answer.astype(dtype), {key: float(f"{value:.4g}") for key, value in bound.items()}


def _stripped(ptx: str) -> str:
    """The same program without comments, debug sections, folder names or spare white space."""
    ptx = re.sub(r"//.*", "", ptx)
    ptx = re.sub(r"\.section\s+\.debug_\w+\s*\{[^}]*\}", "", ptx)
    ptx = re.sub(r'(\.file\s+\d+\s+")[^"]*/', r"\1", ptx)
    ptx = re.sub(r"(\.loc\s.*), function_name .*", r"\1", ptx)  # The name was in a debug section.
    return "".join(" ".join(line.split()) + "\n" for line in ptx.splitlines() if line.strip())


def _write_json(value: Json, path: Path) -> None:
    path.write_text("{\n" + ",\n".join(f'  "{key}": {json.dumps(item)}' for key, item in value.items()) + "\n}\n")
