"""Traces a model in transformers, vLLM, SGLang, mlx-lm or llama.cpp, through a chunked prefill and forced decode."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from dsconform.capture.plan import TRACE, CaptureError, Encoder, Plan, indexer_keys, long_chunk, standard_sequences

_EXAMPLES = """examples:
  dsconform-capture ./model --engine vllm --ranks 8 -o capture
  dsconform-capture ./model --engine transformers --set dtype=float32 -o capture
  dsconform-capture model.gguf --engine llama.cpp -o capture
  dsconform validate ./model --golden capture"""
_CHUNKS = {"transformers": 32, "vllm": 32, "sglang": 64, "mlx": 32, "llama.cpp": 32}
"""The default chunk in each engine. SGLang's must be whole pages, and it forces pages of 64 for V3.2."""
_UNBATCHED = ("transformers", "mlx", "llama.cpp")
"""These run one sequence at a time, so no budget would make two share a step."""
_FOLDER = "DSCONFORM_CAPTURE_FOLDER"
"""Set for the processes of a capture in transformers on several ranks."""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("it takes a whole number from 1 on")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write KEY=VALUE")
    try:
        return key.replace("-", "_"), json.loads({"True": "true", "False": "false"}.get(value, value))
    except json.JSONDecodeError:
        return key.replace("-", "_"), value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dsconform-capture", description=__doc__, epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a folder or a hub id; for llama.cpp, a GGUF file")
    add("--engine", required=True, choices=list(_CHUNKS))
    add(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new folder, or with --draft-steps a new file"
    )
    add("--ranks", type=_positive, default=1, metavar="N", help="tensor-parallel processes (default: 1)")
    prompts = parser.add_mutually_exclusive_group().add_argument
    prompts(
        "--long",
        action=argparse.BooleanOptionalAction,
        help="add two prompts that are long enough to make the indexer select (default: if the model has one)",
    )
    prompts("--prompt", action="append", metavar="TEXT", help="in place of the standard ones; its end is decoded")
    add("--chunk", type=_positive, metavar="N", help="the most tokens in a prefill step (default: 32; 64 in SGLang)")
    add("--decode-steps", type=_positive, default=16, metavar="N", help="for each sequence (default: 16)")
    add("--draft-steps", type=_positive, default=0, metavar="N", help="chain N steps of MTP (transformers only)")
    add("--set", type=_option, action="append", default=[], metavar="KEY=VALUE", help="an argument of the engine")
    return parser


def _engine(arguments: argparse.Namespace) -> Any:
    return import_module(f"dsconform.capture.in_{arguments.engine.replace('.', '_')}")


def _plan(arguments: argparse.Namespace) -> Plan:
    describe = _engine(arguments).describe if arguments.engine == "llama.cpp" else _describe
    config, encode = describe(arguments.model, dict(arguments.set))
    steps = arguments.decode_steps
    chunk = arguments.chunk or _CHUNKS[arguments.engine]
    if not arguments.prompt:
        # An indexer keeps every key of the standard prompts, so those alone would pass any fault of it.
        is_long = bool(config.get("index_topk")) if arguments.long is None else arguments.long
        sequences = standard_sequences(config, encode, steps, is_long)
        keys = indexer_keys(config) if is_long else None
        if keys is not None and arguments.engine not in _UNBATCHED:
            chunk = arguments.chunk or long_chunk(keys)
            if chunk <= keys:
                raise CaptureError(
                    f"with --chunk {chunk}, two long prompts cannot share a step; use {long_chunk(keys)}"
                )
        return Plan(sequences, chunk, steps, keys, arguments.draft_steps)
    if encode is None:
        raise CaptureError(f"{arguments.model} has no tokenizer, which --prompt needs")
    sequences = [encode(prompt) for prompt in arguments.prompt]
    if min(map(len, sequences)) <= steps:
        raise CaptureError(f"each prompt needs more than {steps} tokens, since so many are decoded; see --decode-steps")
    return Plan(sequences, chunk, steps, draft_steps=arguments.draft_steps)


def _describe(model: str, options: dict[str, Any]) -> tuple[dict[str, Any], Encoder | None]:
    """The language model's config, and its tokenizer."""
    if model.lower().endswith(".gguf"):
        raise CaptureError(f"{model} is a GGUF, which needs --engine llama.cpp")
    import transformers

    config, _ = transformers.PretrainedConfig.get_config_dict(model)
    config |= config.get("text_config") or {}
    if Path(model).is_dir() and not any(Path(model).glob("tokenizer*")):
        return config, None
    is_trusted = options.get("trust_remote_code", False)
    return config, transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=is_trusted).encode


def _run(arguments: argparse.Namespace, folder: Path) -> None:
    if arguments.engine == "transformers" and arguments.ranks > 1 and _FOLDER not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={arguments.ranks}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*launcher, *loopback, "-m", "dsconform.capture", *sys.argv[1:]]
        if subprocess.run(command, env=os.environ | {_FOLDER: str(folder)}, check=False).returncode:
            raise CaptureError("a rank failed")
        return
    _engine(arguments).capture(arguments.model, _plan(arguments), folder, arguments.ranks, dict(arguments.set))


def _capture(arguments: argparse.Namespace) -> None:
    """The output appears whole, or not at all."""
    output = arguments.output.absolute()
    if output.exists():
        raise CaptureError(f"{arguments.output} exists already")
    if arguments.draft_steps and (arguments.engine, arguments.ranks) != ("transformers", 1):
        raise CaptureError("--draft-steps needs --engine transformers, on one rank")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as scratch:
        folder = Path(scratch, "capture")
        folder.mkdir()
        _run(arguments, folder)
        if not any(folder.glob("rank0/step*")):
            raise CaptureError("the engine ran no hook, so nothing was captured")
        (folder / TRACE if arguments.draft_steps else folder).rename(output)
    print(f"Captured. Next: dsconform validate {arguments.model} --golden {arguments.output}")


def main() -> None:
    """Exits with 2 on unusable input."""
    arguments = _parser().parse_args()
    try:
        if _FOLDER in os.environ:
            _run(arguments, Path(os.environ[_FOLDER]))
        else:
            _capture(arguments)
    except (CaptureError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
