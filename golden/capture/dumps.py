"""Writes the dumps that the tests read, each by really running its engine. They are of the goldens' `v3-served`."""

import argparse
import shutil
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from environments import DEFAULT_ROOT, SGLANG, TRANSFORMERS, VLLM_0_9

_OUTPUT = Path(__file__).resolve().parent.parent / "dumps"
_TRANSFORMERS = (TRANSFORMERS, "dumps_of_transformers.py")
_SGLANG = (SGLANG, "dumps_of_sglang.py")
_DUMPS = {
    "files": _TRANSFORMERS,
    "transformers": _TRANSFORMERS,
    "transformers-decode-fault": _TRANSFORMERS,
    "transformers-debugger": _TRANSFORMERS,
    "two-ranks": _TRANSFORMERS,
    "two-ranks-heads-fault": _TRANSFORMERS,
    "two-ranks-norm-fault": _TRANSFORMERS,
    "vllm": (VLLM_0_9, "dumps_of_vllm.py"),
    "sglang": _SGLANG,
    "sglang-dumpers": _SGLANG,
}


def main() -> None:
    """Parses the command line, and replaces the dumps that it selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", metavar="PATTERN", help=f"a shell pattern for {', '.join(_DUMPS)}")
    parser.add_argument("--environments", type=Path, default=DEFAULT_ROOT, help="where the environments are kept")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        TRANSFORMERS.run(arguments.environments, "dumps_of_transformers.py", "model", model, model)
        for name, (environment, script) in _DUMPS.items():
            if fnmatchcase(name, arguments.only):
                environment.run(arguments.environments, script, name, model, Path(scratch, name))
                shutil.rmtree(_OUTPUT / name, ignore_errors=True)
                shutil.copytree(Path(scratch, name), _OUTPUT / name)


if __name__ == "__main__":
    main()
