// Quantising 128 channels to e4m3 with a team of 8 lanes. Member j holds channels 8j to 8j + 7 of each half.
#pragma once

#include "narrow_floats.cuh"

constexpr int TEAM = 8;
constexpr int RUN = 128;
constexpr int HALF_RUN = RUN / 2;

// Of the group whose largest magnitudes the team's members pass.
DEVICE float group_scale(float largest, bool power_of_two) {
    largest = lane_max<TEAM>(largest);
    return power_of_two ? next_power_of_two(largest * (1.0f / E4M3_LARGEST)) : largest / E4M3_LARGEST;
}

DEVICE Floats<8> quantized(Floats<8> x, float scale) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = round_e4m3(x[i] / scale);
    return x;
}

// Neighbours trade halves, so that each stores 16 codes. Only the run's first `count` codes are stored.
DEVICE void store_codes(char* g_run, const Floats<8> (&halves)[2], int count) {
    const Words<2> low = e4m3_codes(halves[0]), high = e4m3_codes(halves[1]);
    Words<4> codes = {{low.words[0], low.words[1], high.words[0], high.words[1]}};
    trade(codes.words[0], codes.words[2], 1);
    trade(codes.words[1], codes.words[3], 1);
    const int first = threadIdx.x % 2 * HALF_RUN + threadIdx.x % TEAM / 2 * 16;
    if (first < count) store_words(g_run + first, codes);
}
