"""The pinned Python environment of each engine. Needs only the standard library and `uv`."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_PYTHON_VERSION = "3.11"

_VARIABLES = {
    # Without these, vLLM probes outside addresses and reports its use.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # Eager code on one CPU thread, so that sums keep their order.
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


@dataclass(frozen=True)
class Environment:
    """One version of one engine."""

    engine: str
    version: str

    @property
    def name(self) -> str:
        """Names the environment's folder, its requirements file and its folder of goldens."""
        return f"{self.engine}-{self.version}"

    def build(self, root: Path) -> Path:
        """Creates or updates the environment under `root`, and returns its interpreter."""
        uv = shutil.which("uv")
        if uv is None:
            sys.exit("error: uv is not on the PATH; `pip install uv` provides it")
        folder = root / self.name
        python = folder / "bin" / "python"
        if not python.exists():
            subprocess.run([uv, "venv", "--quiet", "--python", _PYTHON_VERSION, folder], check=True)
        subprocess.run([uv, "pip", "sync", "--python", python, _HERE / "requirements" / f"{self.name}.txt"], check=True)
        return python

    def run(self, root: Path, script: str, *arguments: str | Path) -> None:
        """Runs a script of this folder in the environment, offline."""
        variables = dict(os.environ) | _VARIABLES
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Without bytecode, every import of an engine takes minutes.
        subprocess.run([self.build(root), _HERE / script, *arguments], env=variables, check=True)


TRANSFORMERS = Environment("transformers", "5.27.1")
VLLM_MODELS = Environment("vllm", "0.15.1")
VLLM_V4 = Environment("vllm", "0.35.0")
ENVIRONMENTS = {environment.name: environment for environment in (TRANSFORMERS, VLLM_MODELS, VLLM_V4)}
