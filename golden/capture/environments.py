"""The pinned Python environment of each engine. Needs only the standard library and the installers that it calls."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_PYTHON_VERSION = "3.11"

_VARIABLES = {
    # Without these, the engines probe outside addresses and report their use.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Eager code on one CPU thread, so that sums keep their order.
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "RUST_LOG": "error",
    "GPTQMODEL_CPU_WORKERS": "2",  # It does not start with fewer, which is its default on two cores.
}


def _program(name: str) -> str:
    return shutil.which(name) or sys.exit(
        f"error: {name} is not on the PATH; docs/goldens.md lists what a capture needs"
    )


@dataclass(frozen=True)
class Environment:
    """One version of one engine."""

    engine: str
    version: str
    other_packages: tuple[str, ...] = ()
    """Packages besides torch and transformers that compute part of the result."""
    wrapped_engine: str | None = None
    """The engine's own name, if the package `engine` only carries it."""

    @property
    def name(self) -> str:
        """Names the environment's folder, its requirements file and its folder of goldens."""
        return f"{self.engine}-{self.version}"

    @property
    def _requirements(self) -> Path:
        return _HERE / "requirements" / f"{self.name}.txt"

    def build(self, root: Path) -> Path:
        """Creates or updates the environment under `root`, and returns its interpreter."""
        folder = root / self.name
        python = folder / "bin" / "python"
        if not python.exists():
            subprocess.run([_program("uv"), "venv", "--quiet", "--python", _PYTHON_VERSION, folder], check=True)
        subprocess.run([_program("uv"), "pip", "sync", "--python", python, self._requirements], check=True)
        return python

    def _variables(self, _folder: Path) -> dict[str, str]:
        return {}

    def run(self, root: Path, script: str, *arguments: str | Path, is_online: bool = False) -> None:
        """Runs a script of this folder in the environment. It may download models only if it `is_online`."""
        variables = (
            dict(os.environ) | _VARIABLES | {"PYTHONPATH": f"{_HERE.parent.parent / 'python'}{os.pathsep}{_HERE}"}
        )
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Without bytecode, every import of an engine takes minutes.
        variables |= self._variables(root / self.name) | {"HF_HUB_OFFLINE": str(int(not is_online))}
        subprocess.run([self.build(root), _HERE / script, *arguments], env=variables, check=True)


class CompiledVllm(Environment):
    """vLLM's CPU backend, which has no wheel. It needs a torch built without CUDA, which conda-forge has."""

    _CONDA_PACKAGES = ("pytorch=2.7.1=cpu_mkl*", "torchvision=0.24.0", "numpy=2.4.6", "libnuma=2.0.18")

    def build(self, root: Path) -> Path:
        """Creates or updates the environment under `root`, and returns its interpreter."""
        folder = root / self.name
        python = folder / "bin" / "python"
        if not python.exists():
            create = [_program("micromamba"), "create", "--yes", "--quiet", "--prefix", str(folder)]
            packages = [f"python={_PYTHON_VERSION}", *self._CONDA_PACKAGES]
            subprocess.run([*create, "--override-channels", "--channel", "conda-forge", *packages], check=True)
        install = [_program("uv"), "pip", "install", "--python", str(python), "--no-deps"]
        subprocess.run([*install, "--requirements", self._requirements], check=True)
        variables = {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_DISABLE_AVX512": "true",  # With AVX-512, the build would clone oneDNN.
            "CMAKE_BUILD_TYPE": "None",  # Unoptimised: compiling takes far longer than the tiny models do.
            "MAX_JOBS": "1",
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "CMAKE_PREFIX_PATH": str(folder),
            "CPATH": str(folder / "include"),
            "LIBRARY_PATH": str(folder / "lib"),
        }
        from_source = ["--no-build-isolation", "--no-binary", self.engine, f"{self.engine}=={self.version}"]
        subprocess.run([*install, *from_source], env=dict(os.environ) | variables, check=True)
        return python


class CompiledLlamaCpp(Environment):
    """llama.cpp from the source package of its Python bindings, since only that has the converter.

    The environment's folder keeps the source in `source`, and the libraries in `build/bin`.
    """

    _OPTIONS = (
        "-DCMAKE_BUILD_TYPE=None",  # Unoptimised: compiling takes far longer than the tiny models do.
        "-DBUILD_SHARED_LIBS=ON",
        *(f"-DGGML_{part}=OFF" for part in ("NATIVE", "OPENMP", "CCACHE")),
        *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")),
    )

    def build(self, root: Path) -> Path:
        """Creates or updates the environment under `root`, and returns its interpreter."""
        python = super().build(root)
        source, build = root / self.name / "source", root / self.name / "build"
        if not source.exists():
            self._unpack(python, source)
        variables = dict(os.environ) | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        configure = ["-G", "Ninja", "-S", str(source / "vendor" / "llama.cpp"), "-B", str(build), *self._OPTIONS]
        for arguments in (configure, ["--build", str(build), "--target", "llama"]):
            subprocess.run([python.with_name("cmake"), *arguments], env=variables, check=True)
        bindings_only = ["--no-deps", "--no-build-isolation", "--config-settings", "wheel.cmake=false"]
        subprocess.run([_program("uv"), "pip", "install", "--python", python, *bindings_only, source], check=True)
        return python

    def fast_kernels(self, root: Path) -> Path:
        """Builds ggml as users do, optimised for this CPU. Returns the folder to put on the library path."""
        python, folder = self.build(root), root / self.name
        variables = dict(os.environ) | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        options = [*self._OPTIONS, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        source = folder / "source" / "vendor" / "llama.cpp"
        configure = ["-G", "Ninja", "-S", str(source), "-B", str(folder / "fast"), *options]
        for arguments in (configure, ["--build", str(folder / "fast"), "--target", "ggml"]):
            subprocess.run([python.with_name("cmake"), *arguments], env=variables, check=True)
        return folder / "fast" / "bin"

    def _variables(self, folder: Path) -> dict[str, str]:
        return {"LLAMA_CPP_LIB_PATH": str(folder / "build" / "bin")}

    def _unpack(self, python: Path, source: Path) -> None:
        with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
            download = ["download", "--no-deps", "--no-build-isolation", "--no-binary", self.engine, "--dest", scratch]
            subprocess.run([python, "-m", "pip", *download, f"{self.engine}=={self.version}"], check=True)
            [package] = Path(scratch).iterdir()
            with tarfile.open(package) as archive:
                archive.extractall(scratch, filter="data")
            package.with_name(package.name.removesuffix(".tar.gz")).rename(source)


LLAMA_TOOLS_BUILD = 9222


def llama_tools(root: Path) -> Path:
    """The folder of llama.cpp's programs, such as `llama-quantize`, from conda-forge."""
    folder = root / f"llama.cpp-{LLAMA_TOOLS_BUILD}"
    if not folder.exists():
        create = [_program("micromamba"), "create", "--yes", "--quiet", "--prefix", str(folder)]
        package = f"llama.cpp={LLAMA_TOOLS_BUILD}=cpu*"
        subprocess.run([*create, "--override-channels", "--channel", "conda-forge", package], check=True)
    return folder / "bin"


DEFAULT_ROOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsconform" / "envs"
TRANSFORMERS = Environment("transformers", "5.27.1")
VLLM_0_9 = CompiledVllm("vllm", "0.9.0", ("intel-extension-for-pytorch",))
VLLM_0_15 = Environment("vllm", "0.15.1")
VLLM_0_35 = Environment("vllm", "0.35.0")
MISTRAL_RS = Environment("mistralrs", "0.9.5")
MLX = Environment("mlx-lm", "0.32.2", ("mlx", "mlx-cpu"))
LLAMA_CPP = CompiledLlamaCpp("llama-cpp-python", "0.3.38", ("tokenizers",), wrapped_engine="llama.cpp")
SGLANG = Environment("sglang", "1.0.1")
"""Without its CUDA packages. It has no goldens, and only writes dumps."""
TORCH = Environment("torch", "2.16.0")
"""Only names the casts. They are recorded in transformers' environment."""
LLM_COMPRESSOR = Environment("llmcompressor", "0.15.0", ("compressed-tensors",))
GPTQ_MODEL = Environment("gptqmodel", "7.7.0")
AUTO_AWQ = Environment("autoawq", "0.2.9")
"""These three have no goldens, and only write quantised copies."""
ENVIRONMENTS = {
    item.name: item for item in (TORCH, TRANSFORMERS, VLLM_0_9, VLLM_0_15, VLLM_0_35, MISTRAL_RS, MLX, LLAMA_CPP)
}
