"""Prints the seconds that transformers takes for one layer in float32: time_layer.py CONFIG_JSON TOKENS THREADS

`cargo bench --bench validate` calls it. The weights are random, and the time is the best of a few passes.
"""

import json
import sys
import time

import torch
import transformers

_PASSES = 5


def main() -> None:
    """Builds a model of one layer, which is dense only if every layer of the config is."""
    keys, tokens, threads = json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(threads)
    is_dense = keys["first_k_dense_replace"] >= keys["num_hidden_layers"]
    keys.pop("quantization_config", None)
    keys |= {"num_hidden_layers": 1, "first_k_dense_replace": int(is_dense)}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**keys), dtype=torch.float32).eval()
    embeddings = torch.randn(1, tokens, keys["hidden_size"])
    seconds = []
    with torch.inference_mode():
        for _ in range(_PASSES):
            start = time.perf_counter()
            model(inputs_embeds=embeddings, use_cache=False)
            seconds.append(time.perf_counter() - start)
    print(min(seconds))


if __name__ == "__main__":
    main()
