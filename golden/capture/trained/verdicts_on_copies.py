"""The rows of `copies_sweep.py`. This runs in llama.cpp's environment."""

import ctypes
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from dsconform.capture import in_llama_cpp
from dsconform.capture.llama_cpp_library import Model, Node, function
from dsconform.capture.llama_cpp_stages import Observer
from dsconform.capture.plan import Plan, standard_sequences
from trained.conversion import convert
from trained.copies import COPIES, GGUF_FILE, copy
from trained.damage import DAMAGES, EXPERT, LAYER
from trained.folders import kept
from trained.source import Source

_SOURCE, _LAYERS, _ROTARY_PAIRS = "ibm-granite/granite-3.1-1b-a400m-instruct", 2, 16
_DEEP_SOURCE, _DEEP_LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 30
"""It is dense, but has attention sinks and massive activations, which arise only after the first layers."""
_PROMPT = files("dsconform.capture").joinpath("prose.txt").read_text()[:330]
_TOO_COARSE = "IQ2_XS"
"""Its sublayers' outputs are off by most of their size, so `validate` must not vouch for them."""
_CHUNK, _DECODE_STEPS = 32, 16
_copy_in = function("ggml_backend_tensor_set", None, *[ctypes.c_void_p] * 2, *[ctypes.c_size_t] * 2)


@dataclass(frozen=True)
class _Row:
    name: str
    report: Callable[[], Any]
    verdict: str
    named: str = ""
    """What the first divergence or a problem must name."""


def _report(*arguments: str | Path) -> Any:
    result = subprocess.run([sys.argv[1], *arguments, "--json"], capture_output=True, text=True, check=False)
    return json.loads(result.stdout)


def _judge_copy(model: Path, name: str, damage: Callable[[Path], None] | None, command: str) -> Any:
    golden = kept(
        model.with_name("golden"), lambda folder: _report("record", model, "--prompt", _PROMPT, "-o", folder / "trace")
    )
    with TemporaryDirectory(dir=model.parent) as scratch:
        folder = shutil.copytree(copy(model, name), Path(scratch, name))
        if damage:
            damage(folder)
        if command == "diff":
            return _report("diff", model, folder)
        return _report("validate", folder, "--golden", golden / "trace", "--quantized", "--no-diagnosis")


class _FaultyKernel(Observer):
    """Makes the `node` of one layer too large by a `factor`, in every step or in those of one token."""

    def __init__(self, model: Model, node: str, factor: float, is_in_decode_only: bool = False) -> None:
        super().__init__(model)
        self._node, self._factor, self._is_in_decode_only = f"{node}-{LAYER}", factor, is_in_decode_only

    def watch(self, node: Node) -> Callable[[], None] | None:
        def spoil() -> None:
            spoiled = self._factor * node.value(3)
            _copy_in(ctypes.addressof(node), spoiled.data_ptr(), 0, spoiled.nbytes)

        is_faulty = node.name == self._node and (node.sizes[2] == 1 or not self._is_in_decode_only)
        return spoil if is_faulty else super().watch(node)


_STRONG_EXPERTS = partial(_FaultyKernel, node="ffn_moe_down", factor=1.03, is_in_decode_only=True)
_SHARP_SOFTMAX = partial(_FaultyKernel, node="Qcur", factor=1.01)


def _judge_run(
    model: Path, name: str, options: dict[str, Any], observer: Callable[[Model], Observer] = Observer, text: str = ""
) -> Any:
    path = str(copy(model, name) / GGUF_FILE)
    config, encode = in_llama_cpp.describe(path, {})
    sequences = [encode(text)] if text and encode else standard_sequences(config, encode, _DECODE_STEPS, False)
    plan = Plan(sequences, _CHUNK, _DECODE_STEPS)
    with TemporaryDirectory(dir=model.parent) as scratch, mock.patch.object(in_llama_cpp, "Observer", observer):
        in_llama_cpp.capture(path, plan, Path(scratch), 1, dict(options))
        return _report("validate", path, "--golden", scratch, "--no-diagnosis")


def _rows(model: Path) -> Iterator[_Row]:
    expert = f"layers.{LAYER}.ffn.experts.{EXPERT}.w2"
    for name in COPIES:
        for command in ("diff", "validate"):
            verdict = "inconclusive" if (name, command) == (_TOO_COARSE, "validate") else "pass"
            yield _Row(f"{command} {name}", partial(_judge_copy, model, name, None, command), verdict)
            for fault, damage in DAMAGES.items() if name != "BF16" else ():
                yield _Row(
                    f"{command} {name}, {fault}", partial(_judge_copy, model, name, damage, command), "fail", expert
                )
    for name in ("BF16", "Q8_0", "Q4_K_M", "IQ4_XS"):
        run = partial(_judge_run, model, name)
        yield _Row(f"run {name}", partial(run, {}), "pass")
        yield _Row(f"run {name}, no flash attention", partial(run, {"flash_attn_type": 0}), "pass")
        yield _Row(f"run {name}, float32 cache", partial(run, {"cache_type": "f32"}), "pass")
        faults = {
            "experts 3% too strong in decode": (partial(run, {}, _STRONG_EXPERTS), f"layers.{LAYER}.ffn_out"),
            "softmax scale 1% too large": (partial(run, {}, _SHARP_SOFTMAX), f"layers.{LAYER}.attn.heads"),
            "default RoPE base": (partial(run, {"rope_freq_base": 1e4}), "layers.0.attn.q_rope"),
            "RoPE base 2% too large": (partial(run, {"rope_freq_base": 1250.0}), "layers.0.attn.q_rope"),
        }
        for fault, (report, stage) in faults.items():
            yield _Row(f"run {name}, {fault}", report, "fail", stage)


def _deep_rows(model: Path) -> Iterator[_Row]:
    for name in ("Q8_0", "Q4_K_M", "IQ4_XS", "FP8_DYNAMIC", "W4A16", "MLX"):
        for command in ("diff", "validate"):
            yield _Row(f"deep {command} {name}", partial(_judge_copy, model, name, None, command), "pass")
    for name in ("BF16", "Q8_0", "Q4_K_M"):
        run = partial(_judge_run, model, name)
        yield _Row(f"deep run {name}", partial(run, {}), "pass")
        # Every token then has a massive activation, beside which 8 bits can leave too little of the other channels.
        yield _Row(f"deep run {name}, one word repeated", partial(run, {}, text="no " * 48), "pass or inconclusive")
        yield _Row(
            f"deep run {name}, softmax scale 1% too large",
            partial(run, {}, _SHARP_SOFTMAX),
            "fail",
            f"layers.{LAYER}.attn.heads",
        )


def main() -> None:
    """Prints each row's verdict, and the largest share of a budget that a stage used."""
    folder, pattern = Path(sys.argv[2]).resolve(), (*sys.argv[3:], "*")[0]
    model = kept(folder / "model", lambda output: convert(Source(_SOURCE), output, _LAYERS, _ROTARY_PAIRS))
    (folder / "deep").mkdir(exist_ok=True)
    deep = kept(
        folder / "deep" / "model", lambda output: convert(Source(_DEEP_SOURCE), output, _DEEP_LAYERS, _ROTARY_PAIRS)
    )
    right = []
    for row in (row for row in (*_rows(model), *_deep_rows(deep)) if fnmatchcase(row.name, pattern)):
        report = row.report()
        found = [
            report.get("first_divergence"),
            *(own["message"] for own in report.get("problems", [])),
            report.get("error"),
        ]
        found = [text for text in found if text]
        right.append(report.get("verdict") in row.verdict.split(" or ") and row.named in " ".join(found))
        used = max((float(stage["budget_used"] or 0) for stage in report.get("stages", [])), default=None)
        cells = (row.name, report.get("verdict", "error"), "" if used is None else f"{used:.0%}")
        print("{:48}{:14}{:7}".format(*cells), "" if right[-1] else f"WRONG {found[:3]}", flush=True)
    print(f"{sum(right)} of {len(right)} verdicts are right.")
    sys.exit(0 if all(right) else 1)


if __name__ == "__main__":
    main()
