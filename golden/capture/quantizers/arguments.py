"""The command line that every quantiser's script has."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Arguments:
    """What to quantise, and how."""

    source: Path
    output: Path
    recipe: str
    group: int
    """The inputs that share a scale, where the recipe leaves that open."""
    texts: list[list[int]]
    """The token ids to calibrate on."""


def parse(recipes: Iterable[str]) -> Arguments:
    """Reads `sys.argv`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("recipe", choices=list(recipes))
    parser.add_argument("group", type=int)
    parser.add_argument("texts", type=lambda path: json.loads(Path(path).read_text()), help="a JSON file of token ids")
    return Arguments(**vars(parser.parse_args()))
