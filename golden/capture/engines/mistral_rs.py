"""mistral.rs's wheel, unmodified. It shows only log-probabilities, so each prefix of the input is one request."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

os.environ["MISTRALRS_CPU_KV_F32"] = "1"  # Otherwise the cache is rounded to 16 bits.

from mistralrs import ChatCompletionRequest, ModelDType, Runner, Which

from engines import Job
from traces import Trace

_DTYPES = {torch.float32: ModelDType.F32, torch.bfloat16: ModelDType.BF16, torch.float16: ModelDType.F16}


def capture(job: Job) -> Trace:
    """Loads the checkpoint, and asks for the whole distribution after each token."""
    folder, vocabulary = job.checkpoint.write(), job.model.config["vocab_size"]
    words = _write_tokenizer(folder, vocabulary)
    runner = Runner(Which.Plain(str(folder), dtype=_DTYPES[job.dtype]), prefix_cache_n=0, token_source="none")
    prompt = [words[token] for token in job.model.input_ids()]
    rows = [_next_token(runner, prompt[: end + 1], vocabulary) for end in range(len(prompt))]
    return Trace({"log_probabilities": torch.tensor(rows)})


def _write_tokenizer(folder: Path, vocabulary: int) -> list[str]:
    """Gives each token a word, and writes a chat template that adds nothing. Returns the words."""
    words = [f"w{token}" for token in range(vocabulary)]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = {"chat_template": "{{ messages[0]['content'] }}", "eos_token": words[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(template))
    return words


def _next_token(runner: Any, prompt: list[str], vocabulary: int) -> list[float]:
    request = ChatCompletionRequest(
        messages=[{"role": "user", "content": " ".join(prompt)}],
        model="default",
        max_tokens=1,
        temperature=1.0,
        logprobs=True,
        top_logprobs=vocabulary,
        ignore_eos=True,
    )
    response = runner.send_chat_completion_request(request)
    if response.usage.prompt_tokens != len(prompt):
        raise RuntimeError(f"mistral.rs read {len(prompt)} words as {response.usage.prompt_tokens} tokens")
    by_token = {entry.token: entry.logprob for entry in response.choices[0].logprobs.content[0].top_logprobs}
    return [by_token[token] for token in range(vocabulary)]
