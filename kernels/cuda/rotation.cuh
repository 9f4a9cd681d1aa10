// The rotary embedding of one pair of channels.
#pragma once

#include "common.cuh"

constexpr int ROTARY = 64;
constexpr int PAIRS = ROTARY / 2;

// The cosine and sine, times the amplitude. Whole turns overflow out of the integer product, so the angle is
// reduced exactly at any position, and is rounded to float32 only once it is within half a turn.
DEVICE float2 rotation(i64 position, u64 turns, float amplitude) {
    const int phase = int(u64(position) * turns >> 32);
    float sine, cosine;
    sincospif(float(phase) * 0x1p-31f, &sine, &cosine);
    return {amplitude * cosine, amplitude * sine};
}

DEVICE void rotate(float& a, float& b, float cosine, float sine) {
    const float rotated_a = a * cosine - b * sine;
    b = a * sine + b * cosine;
    a = rotated_a;
}
