"""The dumps of `dumps.py` that SGLang's engine writes, on a CPU and with its plain torch operations.

Two things are changed for that, here and in its workers, which import this file too.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from dump_job import PLAN, job

NAME, MODEL, FOLDER = job()
if NAME == "sglang-dumpers":
    _STAGES = "(embed_tokens|norm|o_proj|processor)[.]output|o_proj[.]inputs"
    _KEPT = f"search('^(input_ids|positions|seq_lens|req_pool)|{_STAGES}', name)"
    os.environ |= {"DUMPER_ENABLE": "1", "DUMPER_NON_INTRUSIVE_MODE": "all", "DUMPER_FILTER": _KEPT}
    os.environ |= {"DUMPER_DIR": str(FOLDER), "DUMPER_EXP_NAME": "dumper", "DUMPER_ENABLE_OUTPUT_CONSOLE": "0"}

# Without a GPU it imports one of vLLM's kernels, which it then never calls.
for _name in ("vllm", "vllm._custom_ops"):
    sys.modules[_name] = module_from_spec(ModuleSpec(_name, None, is_package=True))
vars(sys.modules["vllm._custom_ops"])["rotary_embedding"] = None

import sglang  # noqa: E402
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers  # noqa: E402

from dsconform.capture.in_sglang import capture  # noqa: E402

# Its torch attention reads the cache of latents, so it can run only the absorbed form.
handlers.AttentionBackendRegistry.register("torch_native", lambda _attention, _batch: handlers.AttnForwardMethod.MLA)

_ON_CPU = {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 1024, "context_length": 256}


def _serve_under_both_dumpers() -> None:
    """Two prompts whose decode steps are at neighbouring positions."""
    eager = {"disable_cuda_graph": True, "disable_radix_cache": True, "disable_overlap_schedule": True}
    hooks = str(FOLDER / "hooks")
    engine = sglang.Engine(
        model_path=MODEL, skip_tokenizer_init=True, debug_tensor_dump_output_folder=hooks, **eager, **_ON_CPU
    )
    prompts = [PLAN.sequences[0][:5], PLAN.sequences[1][:6]]
    engine.generate(input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": 3, "ignore_eos": True})
    engine.shutdown()


if __name__ == "__main__":
    if NAME == "sglang":
        capture(MODEL, PLAN, FOLDER, 1, _ON_CPU)
    else:
        _serve_under_both_dumpers()
