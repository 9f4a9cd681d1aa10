"""Puts the CUDA toolkit that pip has installed where builds look for one."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def _append(variable: str, folder: str | Path) -> None:
    folders = [own for own in os.environ.get(variable, "").split(os.pathsep) if own]
    os.environ[variable] = os.pathsep.join(dict.fromkeys([*folders, str(folder)]))


def use_nvcc_from_pip() -> None:
    """A toolkit that the machine has already comes first."""
    _append("PATH", sysconfig.get_path("scripts"))  # For ninja.
    toolkits = (Path(folder, "nvidia", "cu13") for folder in sys.path)
    toolkit = next((own for own in toolkits if (own / "bin" / "nvcc").exists()), None)
    if toolkit and not (os.environ.get("CUDA_HOME") or shutil.which("nvcc")):
        os.environ["CUDA_HOME"] = str(toolkit)
        _append("PATH", toolkit / "bin")
        _append("LIBRARY_PATH", toolkit / "lib")  # nvcc looks in lib64.
