from vllm_rebuilt import rebuilt

grouped_topk = rebuilt("moe/grouped_topk_kernels.cu", "_moe_C.grouped_topk")
