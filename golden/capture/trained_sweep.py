"""Tests `dsconform validate` on trained weights: sound runs of transformers must pass, and planted bugs must fail.

    python golden/capture/trained_sweep.py target/release/dsconform HuggingFaceTB/SmolLM2-135M-Instruct FOLDER

The converted checkpoint and its captures are kept in FOLDER and used again. The exit code is 1 if a verdict is wrong.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ.update(TQDM_DISABLE="1", TRANSFORMERS_VERBOSITY="error")

from safetensors.torch import load_file
from transformers import AutoTokenizer

from dsconform.capture import in_transformers
from dsconform.capture.plan import STANDARD, Plan, standard_sequences
from trained.conversion import convert, fidelity
from trained.folders import kept
from trained.planted import BUGS, PlantedBug
from trained.source import ConversionError, Source

_DTYPES = ("float32", "bfloat16", "float16")
_LONG_TOKENS = 512
_CHUNK = 32
_DECODE_STEPS = 16
_TOPICS = sorted({text for text in topics.values() if len(text) > 2000})
"""The longer topics of Python's manual. Half of any one has more tokens than a standard prompt."""


@dataclass(frozen=True)
class _Run:
    """One capture. Text 0 is the standard one of `dsconform-capture`."""

    name: str
    dtype: str
    text: int = 0
    bug: PlantedBug | None = None
    is_long: bool = False
    """Whether it runs one long prompt in place of a text."""

    @property
    def is_eager(self) -> bool:
        """Odd texts use transformers' plain attention and experts, which round elsewhere than its default ones."""
        return self.text % 2 == 1


def _runs(dtypes: list[str], texts: int, bugs: dict[str, PlantedBug]) -> Iterator[_Run]:
    """Runs that can share a loaded model follow each other."""
    for dtype in dtypes:
        yield from (_Run(name, dtype, bug=bug, is_long=bug.needs_long_prompt) for name, bug in bugs.items())
        if any(bug.needs_long_prompt for bug in bugs.values()):
            yield _Run("sound-long", dtype, is_long=True)
        yield from (_Run(f"sound-{text}", dtype, text) for text in [*range(0, texts, 2), *range(1, texts, 2)])


def _plan(model: Path, config: dict[str, Any], run: _Run) -> Plan:
    encode = AutoTokenizer.from_pretrained(model).encode
    if run.is_long:
        return Plan([encode(topics["execmodel"])[:_LONG_TOKENS]], _CHUNK, _DECODE_STEPS)
    if run.text == 0:
        return Plan(standard_sequences(config, encode, _DECODE_STEPS, False), _CHUNK, _DECODE_STEPS)
    topic = _TOPICS[run.text - 1]
    halves = (topic[len(topic) // 2 :], topic[: len(topic) // 2])
    sequences = [encode(half)[: prefill + _DECODE_STEPS] for half, (_, prefill) in zip(halves, STANDARD, strict=True)]
    return Plan(sequences, _CHUNK, _DECODE_STEPS)


@lru_cache(maxsize=1)
def _network(model: Path, dtype: str, is_eager: bool) -> Any:
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"} if is_eager else {}
    return in_transformers.load(str(model), 1, {"dtype": dtype} | kernels)


def _capture(model: Path, run: _Run, folder: Path) -> None:
    network = _network(model, run.dtype, run.is_eager)
    with run.bug.planted_in(network) if run.bug else nullcontext():
        in_transformers.trace(network, _plan(model, network.config.to_dict(), run), folder)


def _convert(source: Source, layers: int, rotary_pairs: int, folder: Path) -> None:
    convert(source, folder, layers, rotary_pairs)
    print(fidelity(source, folder, layers, files("dsconform.capture").joinpath("prose.txt").read_text()))


def _overflowed(capture: Path) -> bool:
    """Eager attention stores `q · k` before it scales it, which can exceed float16. Such a run is not sound."""
    steps = map(load_file, capture.rglob("*.safetensors"))
    return any(not step["logits"].isfinite().all() for step in steps if "logits" in step)


def _has_right_verdict(program: str, model: Path, capture: Path, run: _Run) -> bool:
    """Validates one capture, and prints its row of the table."""
    command = [program, "validate", str(model), "--golden", str(capture), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    report = json.loads(result.stdout or "{}")
    verdict = report.get("verdict", "error")
    is_faulty = run.bug is not None or (run.dtype == "float16" and _overflowed(capture))
    is_right = (verdict, result.returncode) == (("fail", 1) if is_faulty else ("pass", 0))
    used = max((float(stage["budget_used"] or 0) for stage in report.get("stages", [])), default=0.0)
    faults = ", ".join(match["fault"] for match in report.get("diagnosis", []))
    findings = [report.get("first_divergence"), faults, report.get("description"), report.get("error")]
    found = "; ".join(str(finding) for finding in findings if finding) if report else result.stderr.strip()
    _print_row(run.dtype, run.name, verdict if is_right else f"{verdict}, WRONG", f"{used:.0%}", found)
    return is_right


def _print_row(dtype: str, name: str, verdict: str, used: str, found: str) -> None:
    print(f"{dtype:9} {name:32} {verdict:19} {used:>11}  {found}".rstrip(), flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("program", help="the dsconform to test")
    add("source", help="a Llama or Granite-MoE model, as a folder or a hub id")
    add("folder", type=Path)
    add("--layers", type=int, metavar="N", help="keep only the first layers (default: all)")
    add("--rotary-pairs", type=int, default=24, metavar="N", help="a head's pairs that still rotate (default: 24)")
    add("--texts", type=int, default=20, metavar="N", help="sound runs in each dtype (default: 20)")
    add("--dtypes", nargs="+", choices=_DTYPES, default=list(_DTYPES))
    add("--bugs", default="*", metavar="PATTERN", help=f"a shell pattern for {', '.join(BUGS)}")
    return parser


def main() -> None:
    """Prints a row for each run."""
    parser = _parser()
    arguments = parser.parse_args()
    if not 0 < arguments.texts <= len(_TOPICS) + 1:
        parser.error(f"--texts takes 1 to {len(_TOPICS) + 1}")
    try:
        source = Source(arguments.source)
        layers = source.config["num_hidden_layers"] if arguments.layers is None else arguments.layers
        home = arguments.folder / f"{Path(arguments.source).name}-{layers}-layers-{arguments.rotary_pairs}-pairs"
        model = kept(home / "model", partial(_convert, source, layers, arguments.rotary_pairs))
    except (ConversionError, OSError) as error:
        parser.error(str(error))
    possible = {name: bug for name, bug in BUGS.items() if source.has_experts or not bug.needs_experts}
    bugs = {name: bug for name, bug in possible.items() if fnmatchcase(name, arguments.bugs)}
    if not bugs:
        parser.error(f"--bugs matches none of {', '.join(possible)}")
    _print_row("Dtype", "Run", "Verdict", "Budget used", "Found")
    right = []
    for run in _runs(arguments.dtypes, arguments.texts, bugs):
        capture = kept(home / run.dtype / run.name, partial(_capture, model, run))
        right.append(_has_right_verdict(arguments.program, model, capture, run))
    print(f"{sum(right)} of {len(right)} verdicts are right.")
    sys.exit(0 if all(right) else 1)


if __name__ == "__main__":
    main()
