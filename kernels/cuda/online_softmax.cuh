// FlashAttention's online softmax, in base 2, on mma accumulator fragments.
#pragma once

#include "common.cuh"

// The row maximum before any key. Unlike -inf, it can be subtracted from itself.
constexpr float NO_LOGIT = -0x1p127f;

// The largest scaled logit of a row, and its sum of 2^(logit - max). No key gives sum 0.
struct alignas(8) Softmax {
    float max = NO_LOGIT;
    float sum = 0.0f;

    DEVICE float natural_lse() const { return (max + __log2f(sum)) * LN_2; }

    // The factor that normalises the output, given the logit of an attention sink in base e.
    DEVICE float inverse_sum(float sink = minus_infinity()) const {
        return sum == 0.0f ? 0.0f : __fdividef(1.0f, sum + exp2_approx(sink * LOG2_E - max));
    }
};

// A lane holds parts of two rows, lane / 4 and 8 below it: the two halves of each Floats<4>.
struct OnlineSoftmax {
    Softmax rows[2];  // `sum` covers this lane's columns only, until `reduce_sums`

    // Adopts new row maxima, which must be no smaller, and returns the factors that rescale earlier results.
    DEVICE Floats<2> update_max(Floats<2> maxima) {
        Floats<2> rescale;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            rescale[half] = maxima[half] == rows[half].max ? 1.0f : exp2_approx(rows[half].max - maxima[half]);
            rows[half] = {maxima[half], rows[half].sum * rescale[half]};
        }
        return rescale;
    }

    // Turns a tile's scaled and masked logits into unnormalised probabilities, and returns the rescale factors.
    template <int BLOCKS> DEVICE Floats<2> exponentiate(Floats<4> (&tile)[BLOCKS]) {
        Floats<2> maxima = {{rows[0].max, rows[1].max}};
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i) maxima[i / 2 % 2] = fmaxf(maxima[i / 2 % 2], tile[i / 4][i % 4]);
        const Floats<2> rescale = update_max({{warp_reduce_max<4>(maxima[0]), warp_reduce_max<4>(maxima[1])}});
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i) {
            Softmax& row = rows[i / 2 % 2];
            row.sum += tile[i / 4][i % 4] = exp2_approx(tile[i / 4][i % 4] - row.max);
        }
        return rescale;
    }

    DEVICE void reduce_sums() {
#pragma unroll
        for (auto& row : rows) row.sum = warp_reduce_sum<4>(row.sum);
    }
};

// Scales a tile's logits, and masks each row's keys from `visible` on, counted from the start of the tile.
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

// Scales a tile's logits, and adds each key's mask, which is 0 or -inf.
template <int BLOCKS> DEVICE void scale_and_add_masks(Floats<4> (&tile)[BLOCKS], float scale, const float* s_masks) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const Floats<2> masks = load<2>(s_masks + block * 8 + threadIdx.x % 4 * 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) tile[block][i] = fmaf(tile[block][i], scale, masks[i % 2]);
    }
}

template <int BLOCKS> DEVICE void scale_rows(Floats<4> (&blocks)[BLOCKS], Floats<2> factors) {
#pragma unroll
    for (int i = 0; i < 4 * BLOCKS; ++i) blocks[i / 4][i % 4] *= factors[i / 2 % 2];
}

// Skips the multiplication if no row's maximum rose, as in most tiles of a long sequence.
template <int BLOCKS> DEVICE void rescale_output(Floats<4> (&blocks)[BLOCKS], Floats<2> rescale) {
    if (__any_sync(FULL_MASK, rescale[0] != 1.0f || rescale[1] != 1.0f)) scale_rows(blocks, rescale);
}
