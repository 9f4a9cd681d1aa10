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
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

HERE = Path(__file__).parent
MATRIX = "model.layers.0.mlp.down_proj"
FP8_BLOCK = [16, 32]
SQUARE_BLOCK = {-1: 16, -2: 16}
MODELOPT = {
    "nvfp4": "NVFP4_DEFAULT_CFG",
    "w4a8_nvfp4": "W4A8_NVFP4_FP8_CFG",
    "mxfp8": "MXFP8_DEFAULT_CFG",
    "fp8": "FP8_DEFAULT_CFG",
    "fp8_per_channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8_pb_wo": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
}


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
    rows, columns = linear.weight.shape
    height, width = arguments.block_structure or [
        rows if arguments.strategy == "tensor" else 1,
        arguments.group_size or columns,
    ]
    blocks = linear.weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = generate_gparam(blocks.min(), blocks.max())
        linear.weight_global_scale.copy_(global_scale)
        linear.input_global_scale.copy_(generate_gparam(torch.tensor(-4.0), torch.tensor(4.0)))
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    linear.weight_scale.copy_(scales.view_as(linear.weight_scale))
    if hasattr(linear, "input_scale"):
        linear.input_scale.fill_(4.0 / 448)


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


def modelopt(model: Any, preset: str, folder: Path) -> Any:
    shape = model.get_submodule(MATRIX).weight.shape
    settings = copy.deepcopy(getattr(mtq, MODELOPT[preset]))
    if preset == "fp8_pb_wo":
        weights = next(rule for rule in settings["quant_cfg"] if rule["quantizer_name"] == "*weight_quantizer")
        weights["cfg"]["block_sizes"] = SQUARE_BLOCK
    mtq.quantize(model, settings, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, torch.bfloat16, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    codes, scale = stored[f"{MATRIX}.weight"], stored[f"{MATRIX}.weight_scale"]
    if "nvfp4" in preset:
        sizes = {"double_scale": stored[f"{MATRIX}.weight_scale_2"], "block_sizes": {-1: shape[1] // scale.shape[1]}}
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale, **sizes)
    if preset == "mxfp8":
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    if preset == "fp8_pb_wo":
        return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale.squeeze(), block_sizes=SQUARE_BLOCK)
    return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))


def main() -> None:
    torch.set_grad_enabled(False)
    model = tiny_model()
    model.save_pretrained(HERE / "original")
    expanded = {}
    for preset in ["NVFP4", "MXFP4A16", "FP8_BLOCK", "FP8_DYNAMIC", "FP8", "MXFP8", "MXFP6A16"]:
        name = f"compressed-tensors-{preset.lower()}"
        expanded[name] = compressed_tensors(copy.deepcopy(model), preset, HERE / name)
    for preset in MODELOPT:
        expanded[f"modelopt-{preset}"] = modelopt(copy.deepcopy(model), preset, HERE / f"modelopt-{preset}")
    versions = {tool: version(tool) for tool in ["torch", "transformers", "compressed-tensors", "nvidia-modelopt"]}
    save_file(expanded, HERE / "expanded.safetensors", versions)
    for unused in HERE.glob("*/generation_config.json"):
        unused.unlink()


if __name__ == "__main__":
    main()
