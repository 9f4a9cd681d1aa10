"""Quantises one tiny model with compressed-tensors and with NVIDIA's ModelOpt, on the CPU.

Each folder beside this file is a checkpoint as its tool wrote it. `expanded.safetensors` holds one matrix as each
tool decodes it, and the tools' versions. Needs torch, transformers, compressed-tensors and nvidia-modelopt.
"""

import copy
from importlib.metadata import version
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

HERE = Path(__file__).parent
MATRIX = "model.layers.0.mlp.down_proj"
FP8_BLOCK = [16, 32]


def tiny_model() -> Any:
    torch.manual_seed(0)
    config = DeepseekV3Config(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_nextn_predict_layers=0,
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=8,
        qk_rope_head_dim=16,
        v_head_dim=16,
        architectures=["DeepseekV3ForCausalLM"],
    )
    return DeepseekV3ForCausalLM(config).to(torch.bfloat16).eval()


def observe_extremes(linear: Any) -> None:
    """Stands in for llm-compressor's min-max observer. The scales come from compressed-tensors' own functions."""
    arguments = linear.quantization_scheme.weights
    height, width = arguments.block_structure or [1, arguments.group_size]
    blocks = linear.weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = generate_gparam(blocks.min(), blocks.max())
        linear.weight_global_scale.copy_(global_scale)
        linear.input_global_scale.copy_(generate_gparam(torch.tensor(-4.0), torch.tensor(4.0)))
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    linear.weight_scale.copy_(scales)


def compressed_tensors(model: Any, preset: str, folder: Path) -> Any:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.block_structure:
        scheme.weights.block_structure = FP8_BLOCK
        scheme.input_activations.group_size = FP8_BLOCK[1]
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            observe_extremes(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return model.get_submodule(MATRIX).weight


def modelopt(model: Any, folder: Path) -> Any:
    shape = model.get_submodule(MATRIX).weight.shape
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, torch.bfloat16, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    codes, scale, global_scale = (stored[f"{MATRIX}.{part}"] for part in ["weight", "weight_scale", "weight_scale_2"])
    packed = NVFP4QTensor(shape, torch.float32, codes)
    return packed.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})


def main() -> None:
    torch.set_grad_enabled(False)
    model = tiny_model()
    model.save_pretrained(HERE / "original")
    expanded = {}
    for preset in ["NVFP4", "MXFP4A16", "FP8_BLOCK"]:
        name = f"compressed-tensors-{preset.lower()}"
        expanded[name] = compressed_tensors(copy.deepcopy(model), preset, HERE / name)
    expanded["modelopt-nvfp4"] = modelopt(copy.deepcopy(model), HERE / "modelopt-nvfp4")
    versions = {tool: version(tool) for tool in ["torch", "transformers", "compressed-tensors", "nvidia-modelopt"]}
    save_file(expanded, HERE / "expanded.safetensors", versions)
    for unused in HERE.glob("*/generation_config.json"):
        unused.unlink()


if __name__ == "__main__":
    main()
