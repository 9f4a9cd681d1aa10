"""The capture of `dumps.py` in vLLM's whole engine, on its compiled CPU backend."""

import os

os.environ |= {"VLLM_USE_V1": "0", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_MOE_PREPACK": "0", "VLLM_MLA_DISABLE": "1"}

from dsconform.capture.in_vllm import capture
from dump_job import PLAN, job

if __name__ == "__main__":
    _, model, folder = job()
    capture(model, PLAN, folder, 1, {"dtype": "float32", "block_size": 16})
