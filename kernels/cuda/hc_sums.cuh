// What the first launch of hc/pre, hc/post_pre and hc/head leaves for the second: for each token and each split of the
// channels, its products with the projection's rows, and then its sum of squares.
#pragma once

#include "hc_mix.cuh"

// The projection's rows: 4 for pre, 4 for post and 16 for comb. hc/head has only the first 4.
constexpr int MIXES = (2 + STREAMS) * STREAMS;
constexpr int SQUARES = MIXES;
constexpr int SUM_WIDTH = WARP;
// The contract's 8192 channels, in chunks of 64.
constexpr int MAX_SPLITS = 128;
static_assert(SQUARES < SUM_WIDTH, "one lane adds up each of a token's sums");
