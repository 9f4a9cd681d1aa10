// Eight lanes quantise a 1x128 tile to e4m3. Lane j of them holds channels 8j to 8j + 7 of each half of the tile.
#pragma once

#include "narrow_floats.cuh"

constexpr int TILE_LANES = 8;
constexpr int TILE = 128;
constexpr int HALF_TILE = TILE / 2;
static_assert(TILE == TILE_LANES * 16, "each lane quantises 8 channels of each half, and stores 16 bytes");
static_assert(TILE_LANES % 2 == 0 && WARP % TILE_LANES == 0, "the lanes of a tile pair up within one warp");

// The scale of a quantisation group, given each lane's own amax.
DEVICE float group_scale(float amax, bool power_of_two) {
    amax = warp_reduce_max<TILE_LANES>(amax);
    return power_of_two ? next_power_of_two(amax * (1.0f / E4M3_MAX)) : amax / E4M3_MAX;
}

DEVICE Floats<8> quantized(Floats<8> x, float scale) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = round_e4m3(x[i] / scale);
    return x;
}

// Neighbouring lanes swap halves, so that each stores 16 bytes. Only the tile's first `count` values are stored.
DEVICE void store_codes(char* g_tile, const Floats<8> (&halves)[2], int count) {
    const Words<2> low = e4m3_codes(halves[0]), high = e4m3_codes(halves[1]);
    Words<4> codes = {{low.words[0], low.words[1], high.words[0], high.words[1]}};
    transpose_pair(codes.words[0], codes.words[2], 1);
    transpose_pair(codes.words[1], codes.words[3], 1);
    const int first = threadIdx.x % 2 * HALF_TILE + threadIdx.x % TILE_LANES / 2 * 16;
    if (first < count) store_words(g_tile + first, codes);
}
