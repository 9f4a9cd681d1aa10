"""Chained draft steps in transformers' `MtpModel`, over sequences that the main model has computed."""

from collections import defaultdict
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dsconform.capture.dump import Pick, chosen_experts, first
from dsconform.capture.plan import TRACE, CaptureError

Stages = dict[str, torch.Tensor]


def load(network: Any, steps: int) -> Any:
    """The drafter of the checkpoint that `network` came from. Its `steps` take the MTP modules in turn."""
    kind = getattr(import_module("transformers.modeling_layers"), "MtpModel", None)
    layers, modules = network.config.num_hidden_layers, getattr(network.config, "num_mtp_layers", 0)
    if kind is None or not modules:
        raise CaptureError(f"transformers finds no MTP module that it can run in this {network.config.model_type}")
    # transformers finds the modules by these patterns, and its own fit only the published number of layers.
    patterns = [rf"model\.layers\.{layers + module}\." for module in range(modules)]
    try:
        with patch.object(network, "_keys_to_ignore_on_load_unexpected", patterns):
            drafter = kind.from_pretrained(network, device_map={"": network.lm_head.weight.device})
    except (RuntimeError, ValueError) as error:
        raise CaptureError(f"transformers did not load the MTP modules: {error}") from error
    drafter.layers = torch.nn.ModuleList(drafter.layers[step % modules] for step in range(steps))
    return drafter.eval()


def stages(drafter: Any, tokens: torch.Tensor, final_norm: torch.Tensor) -> Stages:
    """The `mtp.K.*` of one sequence, from its `tokens` and the main model's last state."""
    calls: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
    device = drafter.shared_head.weight.device
    with ExitStack() as hooks, torch.no_grad():
        for module in set(drafter.layers):
            _watch(module, calls, hooks)
        positions = torch.arange(1, len(tokens), device=device)
        drafter(tokens[None, 1:].to(device), final_norm[None, :-1].to(device), None, positions[None], None)
    # The last K rows of step K read tokens that the drafter sampled.
    return {
        f"mtp.{step}.{stage}": value[: len(value) - step]
        for stage, values in calls.items()
        for step, value in enumerate(values)
    }


def _watch(module: Any, calls: defaultdict[str, list[torch.Tensor]], hooks: ExitStack) -> None:
    def keep(stage: str, part: Any, pick: Pick = lambda result: first(result)[0]) -> None:
        hook = part.register_forward_hook(lambda _part, _args, result: calls[stage].append(pick(result).cpu().clone()))
        hooks.enter_context(hook)

    layer = module.mtp_block
    keep("in", module.eh_proj)
    keep("attn_in", layer.input_layernorm)
    keep("attn_out", layer.self_attn)
    keep("ffn_in", layer.post_attention_layernorm)
    keep("router.ids", layer.mlp.gate, chosen_experts)
    keep("ffn_out", layer.mlp)
    keep("out", layer)
    keep("final_norm", module)


def write_trace(drafter: Any, folder: Path) -> None:
    """Joins the main model's dump in `folder` and its draft steps in one trace, since a dump cannot hold those."""
    paths = sorted(folder.glob("rank0/step*.safetensors"), key=lambda path: int(path.stem.removeprefix("step")))
    steps = [_unbatched(load_file(path), number) for number, path in enumerate(paths)]
    steps.sort(key=lambda step: int(step["sequence_ids"][0]))
    trace = _joined(steps)
    trace["logit_rows"] = torch.tensor([len(step["step"]) for step in steps]).cumsum(0) - 1
    sequences = [trace["sequence_ids"] == sequence for sequence in trace["sequence_ids"].unique()]
    if min(int(rows.sum()) for rows in sequences) <= len(drafter.layers):
        raise CaptureError(f"each sequence needs more than {len(drafter.layers)} tokens for so many draft steps")
    trace |= _joined([stages(drafter, trace["input_ids"][rows], trace["final_norm"][rows]) for rows in sequences])
    with safe_open(paths[0], "pt") as step:
        metadata = {key: step.metadata()[key] for key in ("engine", "engine_version", "dtype")}
    save_file(trace, folder / TRACE, metadata | {"format": "dsconform-trace-1"})


def _unbatched(step: Stages, number: int) -> Stages:
    """Only the router's results have no batch axis."""
    rows = {name: value if name.endswith("router.ids") else value[0] for name, value in step.items()}
    return rows | {"step": torch.full_like(rows["positions"], number)}


def _joined(parts: list[Stages]) -> Stages:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
