// RoPE on one pair of channels.
#pragma once

#include "common.cuh"

constexpr int ROPE_DIM = 64;  // qk_rope_head_dim
constexpr int PAIRS = ROPE_DIM / 2;

// Returns the cosine and sine, times YaRN's `mscale`. `inv_freq` is in fixed point, with 2^64 to a full turn, so full
// turns overflow out of the integer product. The angle is thus reduced exactly at any position, and is rounded to
// float32 only once it is within [-pi, pi).
DEVICE float2 rope_cos_sin(i64 position, u64 inv_freq, float mscale) {
    const int phase = int(u64(position) * inv_freq >> 32);
    float sine, cosine;
    sincospif(float(phase) * 0x1p-31f, &sine, &cosine);
    return {mscale * cosine, mscale * sine};
}

DEVICE void rotate(float& a, float& b, float cosine, float sine) {
    const float rotated_a = a * cosine - b * sine;
    b = a * sine + b * cosine;
    a = rotated_a;
}
