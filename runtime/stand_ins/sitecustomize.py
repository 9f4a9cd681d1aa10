"""Gives the emulated card to each Python that starts under it."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("dsconform") is not None:
    from dsconform.card.session import attach

    attach()

# This file hides the one that the Python may have had.
_others = [folder for folder in sys.path if not Path(folder, "libdsconform_runtime.so").is_symlink()]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
