"""Builds an engine's pinned environments and captures its goldens again."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import DEFAULT_ROOT, ENVIRONMENTS, TORCH, TRANSFORMERS, Environment

_DATA = Path(__file__).resolve().parent.parent / "data"


def _capture(environment: Environment, pattern: str, root: Path, output: Path) -> None:
    if environment == TORCH:
        TRANSFORMERS.run(root, "casts.py", output / environment.name)
        return
    with tempfile.TemporaryDirectory() as witnesses:
        if environment != TRANSFORMERS:
            TRANSFORMERS.run(root, "worker.py", "witness", environment.name, pattern, witnesses)
        environment.run(root, "worker.py", "capture", environment.name, pattern, witnesses, output / environment.name)


def main() -> None:
    """Parses the command line and runs each environment that it selects."""
    engines = sorted({environment.engine for environment in ENVIRONMENTS.values()})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=[*engines, *ENVIRONMENTS], help="an engine, or one version of it")
    parser.add_argument(
        "--only", default="*", metavar="PATTERN", help="a shell pattern for MODEL.DTYPE, such as 'v3.*'"
    )
    parser.add_argument("--output", type=Path, default=_DATA, help="where the goldens go (default: golden/data)")
    parser.add_argument(
        "--environments",
        type=Path,
        default=DEFAULT_ROOT,
        help="where the environments are kept (default: %(default)s)",
    )
    arguments = parser.parse_args()
    for environment in ENVIRONMENTS.values():
        if arguments.engine in (environment.engine, environment.name):
            try:
                _capture(environment, arguments.only, arguments.environments, arguments.output)
            except subprocess.CalledProcessError as error:
                sys.exit(f"error: {environment.name} was not captured: {error}")


if __name__ == "__main__":
    main()
