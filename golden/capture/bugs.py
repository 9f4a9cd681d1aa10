"""The upstream bugs that goldens keep as known divergences."""

import configs
from cross_check import Bug
from traces import Divergence

ROUTED_WEIGHTS_ZERO = Bug(
    Divergence(
        "routed-weights-zero",
        "With group_limited_greedy, every routed expert gets the weight 0, so only the shared experts act.",
        "log_probabilities",
    ),
    acts_like={"routed_scaling_factor": 0.0},
)

BEST_TWO_IN_V2 = Bug(
    Divergence(
        "groups-ranked-by-best-two",
        "Every model's expert groups are ranked by the sum of their best two scores, though V2's go by the best one.",
        "layers.1.router.ids",
    ),
    acts_like=None,
    spares_most_tokens=True,
)

SOFTMAX_SCALE = Bug(
    Divergence(
        "softmax-scale-without-mscale",
        "The prefill of the CPU backend for MLA loses YaRN's factor, as intel-extension-for-pytorch ignores the scale.",
        "layers.0.attn.heads",
    ),
    acts_like={
        "rope_scaling": configs.PUBLISHED_ROTATION["rope_scaling"] | {"mscale_all_dim": 0.0, "attention_factor": 1.0}
    },
)

ROTARY_STRIDE = Bug(
    Divergence(
        "query-rotated-by-row",
        "Without YaRN, the CPU's rotary kernel takes the stride of MLA's query heads for that of tokens, "
        "so row t * H + h is turned by the position of token t * H + h, and rows from T on are not turned.",
        "layers.0.attn.heads",
    ),
    acts_like=None,
)

FLOAT16_ROUTED_SCALE = Bug(
    Divergence(
        "float16-routed-scale-kept",
        "In float16 without shared experts, the routed output is multiplied by routed_scaling_factor "
        "although the residual stream is held divided by it.",
        "layers.1.ffn_out",
    ),
    acts_like={"routed_scaling_factor": configs.V2["routed_scaling_factor"] ** 2},
)
