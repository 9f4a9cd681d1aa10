"""Runs vLLM's Triton MLA decode on the emulator, and compares it with numpy.

vLLM's own launcher picks the tiles, grids and strides. Only Triton's launch step is replaced.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import vllm
from vllm.v1.attention.ops import triton_decode_attention

from oracle.answers import attention
from oracle.arrays import BF16, E4M3, F16, F32, I32, Array, DType, Random, load
from oracle.folder import write_launch
from oracle.triton_compiler import Triton

LATENT, ROPE, PAGE, SPLITS = 512, 64, 16, 4
LENGTHS = (3, 77, 301)  # Fewer keys than splits; a ragged page; several tiles in each split.
SCALE = 192**-0.5
FP8_SCALE = 0.5  # A power of two, so that dequantising is exact.

_TORCH_TYPES = {
    F32: torch.float32,
    F16: torch.float16,
    BF16: torch.bfloat16,
    E4M3: torch.float8_e4m3fn,
    I32: torch.int32,
}


def to_torch(array: Array) -> Any:
    return torch.from_numpy(array.view(np.uint8)).view(_TORCH_TYPES[array.dtype.type])


def storage(tensor: Any) -> Array:
    """The whole buffer behind a tensor, sharing its memory."""
    assert tensor.storage_offset() == 0
    dtype = next(dtype for dtype, same in _TORCH_TYPES.items() if same == tensor.dtype)
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().view(dtype)


@dataclass
class Launcher:
    dsconform: str
    target: int
    warp_instructions: int = 0

    def run(self, function: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        given = dict(zip(function.arg_names, args, strict=False)) | kwargs
        options = {name: given.pop(name) for name in ("num_warps", "num_stages")}
        constants, arguments = {}, {}
        for parameter in function.params:
            value = given.get(parameter.name, parameter.default)
            if parameter.is_constexpr or (isinstance(value, int) and value == 1):  # Triton's JIT folds a 1 too.
                constants[parameter.name] = value
            else:
                arguments[parameter.name] = storage(value) if torch.is_tensor(value) else value
        buffers = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_launch(Triton(function, self.target, grid, constants, options).compile(arguments), buffers, folder)
            files = ["launch.json", "--inputs", "inputs.safetensors", "-o", "outputs.safetensors"]
            command = [self.dsconform, "ptx", "run", "--json", *files]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                sys.exit(f"error: {function.__name__} failed: {result.stdout}{result.stderr}")
            self.warp_instructions += json.loads(result.stdout)["counters"]["warp_instructions"]
            for name, changed in load(folder / "outputs.safetensors").items():
                buffers[name][:] = changed


def check(launcher: Launcher, heads: int, dtype: DType, cache_type: DType) -> bool:
    """Prints a row of the table, and says whether every element was within its bound."""
    for kernel in (triton_decode_attention._fwd_grouped_kernel_stage1, triton_decode_attention._fwd_kernel_stage2):
        kernel.run = partial(launcher.run, kernel)
    random, batch, pages = Random("mla"), len(LENGTHS), triton.cdiv(max(LENGTHS), PAGE)
    q = random.values(dtype, batch, heads, LATENT + ROPE)
    cache = random.values(cache_type, batch * pages, PAGE, 1, LATENT + ROPE)
    table = random.permutation(batch * pages).reshape(batch, pages)
    cache_scale = FP8_SCALE if cache_type == E4M3 else 1.0
    out = np.full((batch, heads, LATENT), np.nan, dtype)
    triton_decode_attention.decode_attention_fwd(
        q=to_torch(q),
        k_buffer=to_torch(cache),
        v_buffer=to_torch(cache)[..., :LATENT],
        o=to_torch(out),
        lse=torch.full((batch, heads), torch.nan),
        req_to_token=to_torch(table),
        b_seq_len=to_torch(np.array(LENGTHS, I32)),
        attn_logits=torch.full((batch, heads, SPLITS, LATENT + 1), torch.nan),
        num_kv_splits=SPLITS,
        sm_scale=SCALE,
        page_size=PAGE,
        k_scale=torch.tensor([cache_scale]),
        v_scale=torch.tensor([cache_scale]),
        is_mla=True,
    )

    errors, answers, shares = [], [], []
    for request, length in enumerate(LENGTHS):
        keys = cache[table[request]].reshape(-1, LATENT + ROPE)[:length].astype(F32) * cache_scale
        expected = attention(q[request], keys, keys[:, :LATENT], SCALE)
        answers.append(expected.answer)
        errors.append(abs(out[request].astype(F32) - expected.answer))
        shares.append(errors[-1] / (expected.absolute + expected.relative * abs(expected.answer)))
    types = " | ".join(np.dtype(each).name for each in (dtype, cache_type))
    figures = f"{np.linalg.norm(errors) / np.linalg.norm(answers):.1e} | {np.max(shares):.2f}"
    print(f"| sm_{launcher.target} | {heads} | {types} | {launcher.warp_instructions:,} | {figures} |", flush=True)
    return bool(np.max(shares) <= 1)


def main(dsconform: str) -> None:
    print(f"vLLM {vllm.__version__}, Triton {triton.__version__}\n")
    print("| Target | Heads | Query | Cache | Warp instructions | Relative L2 error | Worst error / bound |")
    print("| --- " * 7 + "|")
    runs = [(80, 16, BF16, BF16), (80, 16, F16, F16), (90, 16, F16, F16), (90, 128, BF16, BF16), (90, 16, BF16, E4M3)]
    verdicts = [check(Launcher(dsconform, target), *shape) for target, *shape in runs]
    if not all(verdicts):
        sys.exit("error: an output is outside its bound")


if __name__ == "__main__":
    main(sys.argv[1])
