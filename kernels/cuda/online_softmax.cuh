// The running softmax of attention, in base 2, on the results of tensor cores.
#pragma once

#include "common.cuh"

// The maximum before any key. Unlike -inf, it can be subtracted from itself.
constexpr float NO_LOGIT = -0x1p127f;

// The largest scaled logit of a row, and its sum of 2^(logit - max). No key gives sum 0.
struct alignas(8) Softmax {
    float max = NO_LOGIT;
    float sum = 0.0f;

    DEVICE float natural_lse() const { return (max + __log2f(sum)) * LN_2; }

    // What normalises the weighted values, beside a sink with this natural logit.
    DEVICE float inverse_sum(float sink = minus_infinity()) const {
        return sum == 0.0f ? 0.0f : __fdividef(1.0f, sum + exp2_approx(sink * LOG2_E - max));
    }
};

// A lane holds parts of two rows, lane / 4 and 8 below it: the two halves of each Floats<4>.
struct TwoRows {
    Softmax rows[2];  // `sum` covers this lane's columns only, until `complete`

    // Moves to maxima that are no smaller, and gives what earlier weights must be multiplied by.
    DEVICE Floats<2> raise(Floats<2> maxima) {
        Floats<2> decay;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            decay[half] = maxima[half] == rows[half].max ? 1.0f : exp2_approx(rows[half].max - maxima[half]);
            rows[half] = {maxima[half], rows[half].sum * decay[half]};
        }
        return decay;
    }

    // Turns a tile's scaled and masked logits into weights. The result is that of `raise`.
    template <int BLOCKS> DEVICE Floats<2> weigh(Floats<4> (&tile)[BLOCKS]) {
        Floats<2> maxima = {{rows[0].max, rows[1].max}};
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i) maxima[i / 2 % 2] = fmaxf(maxima[i / 2 % 2], tile[i / 4][i % 4]);
        const Floats<2> decay = raise({{lane_max<4>(maxima[0]), lane_max<4>(maxima[1])}});
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i) {
            Softmax& row = rows[i / 2 % 2];
            row.sum += tile[i / 4][i % 4] = exp2_approx(tile[i / 4][i % 4] - row.max);
        }
        return decay;
    }

    DEVICE void complete() {
#pragma unroll
        for (auto& row : rows) row.sum = lane_sum<4>(row.sum);
    }
};

// Scales a tile's logits, and hides from each row the keys from `visible` on, counted from the tile's first.
template <int BLOCKS> DEVICE void scale_and_mask(Floats<4> (&tile)[BLOCKS], float scale, const int (&visible)[2]) {
    const int own = threadIdx.x % 4 * 2, limits[2] = {visible[0] - own, visible[1] - own};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            tile[block][i] = block * 8 + i % 2 < limits[i / 2] ? tile[block][i] * scale : minus_infinity();
        }
    }
}

template <int BLOCKS> DEVICE void scale_rows(Floats<4> (&blocks)[BLOCKS], Floats<2> factors) {
#pragma unroll
    for (int i = 0; i < 4 * BLOCKS; ++i) blocks[i / 4][i % 4] *= factors[i / 2 % 2];
}

// In a long sequence most tiles raise no row's maximum.
template <int BLOCKS> DEVICE void apply_decay(Floats<4> (&blocks)[BLOCKS], Floats<2> decay) {
    if (__any_sync(ALL_LANES, decay[0] != 1.0f || decay[1] != 1.0f)) scale_rows(blocks, decay);
}
