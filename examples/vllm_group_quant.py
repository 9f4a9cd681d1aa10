from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm_rebuilt import rebuilt

__all__ = ["per_token_group_quant_fp8"]

rebuilt(
    "quantization/w8a8/fp8/per_token_group_quant.cu",
    "_C.per_token_group_fp8_quant",
    "per_token_group_quant_fp8",
    "--extended-lambda",
)
