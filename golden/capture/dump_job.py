"""What `dumps.py` asks of a script in an engine's environment."""

import os
import sys
from pathlib import Path

from dsconform.capture.plan import Plan

PLAN = Plan([[(5 + 7 * index) % 48 for index in range(9)], [(3 + 11 * index) % 47 for index in range(23)]], 8, 4)
"""Smaller than the standard one, with the same features: unequal lengths, chunks and decode steps."""


def job() -> tuple[str, str, Path]:
    """The dump's name, the model's folder, and the folder to write, which this makes."""
    name, model, folder = sys.argv[1:]
    Path(folder).mkdir(exist_ok=True)
    # SGLang writes the model's path into its dumps.
    os.chdir(Path(model).parent)
    return name, Path(model).name, Path(folder)
