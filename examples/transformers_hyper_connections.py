"""transformers' hyper-connection read, from its DeepSeek-V4 model."""

from typing import Any

from torch import Tensor
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection


def prepare(
    projection: Tensor,
    base: Tensor,
    alpha: Tensor,
    hidden: int,
    norm_epsilon: float,
    hc_epsilon: float,
    iterations: int,
) -> dict[str, Any]:
    config = DeepseekV4Config(
        hidden_size=hidden, rms_norm_eps=norm_epsilon, hc_eps=hc_epsilon, hc_sinkhorn_iters=iterations
    )
    module = DeepseekV4HyperConnection(config).to(projection.device)
    module.load_state_dict({"fn": projection, "base": base, "scale": alpha})
    return {"module": module}


def run(module: Any, streams: Tensor) -> dict[str, Tensor]:
    post, comb, out = module(streams[None])
    return {"out": out[0], "post": post[0], "comb": comb[0]}
