from vllm_rebuilt import rebuilt

fused_add_rms_norm = rebuilt("layernorm_kernels.cu", "_C.fused_add_rms_norm")
