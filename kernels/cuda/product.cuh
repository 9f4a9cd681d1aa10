// What the matrix products share: their arguments, which rows and weights a tile takes, and its output.
#pragma once

#include "segments.cuh"
#include "tensor_core.cuh"

// Channels that share a scale. Their products are summed on the tensor cores, and then scaled and added in float32.
constexpr int SLAB = 128;
// A tile takes two bands of this many weight rows: consecutive ones, or the gate and the up rows of the same outputs.
constexpr int BAND = 64;

struct ProductParams {
    const char* x;          // [rows, depth]; without `offsets`, [rows, groups, depth]
    const float* x_scales;  // [rows, slabs], if x is FP8
    const char* w;          // [groups, weight rows, depth]
    const void* w_scales;   // float [groups, weight rows / 128, slabs]; for FP4, ue8m0 [groups, weight rows, 4 * slabs]
    const int* offsets;     // [groups + 1]: where each group's rows start; null if every group has all rows
    void* out;              // [rows, columns], or [rows, groups, columns]
    u64 x_row_bytes, out_stride;  // from one row and group to the next
    u32 rows, groups, columns, depth;
    u32 gated;              // whether the weight has `columns` gate rows and then as many up rows
    float limit;            // of SwiGLU's clamps
    Element out_type;
    u32 slabs;

    DEVICE u32 weight_rows() const { return gated ? 2 * columns : columns; }
    DEVICE u32 tile_columns() const { return gated ? BAND : 2 * BAND; }
    DEVICE u32 band_start(u32 column_tile, u32 band) const {
        return column_tile * tile_columns() + band * (gated ? columns : BAND);
    }

    // The FP8 scales of the block of weight rows in which a band lies, one for each slab.
    DEVICE const float* block_scales(u32 group, u32 column_tile, u32 band) const {
        const u64 block = u64(group) * divide_up(weight_rows(), SLAB) + band_start(column_tile, band) / SLAB;
        return static_cast<const float*>(w_scales) + block * slabs;
    }
};

DEVICE Floats<4> swiglu(Floats<4> gate, const Floats<4>& up, float limit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float clamped = fminf(gate[i], limit);
        gate[i] = __fdividef(clamped, 1.0f + exp2_approx(-LOG2_E * clamped)) * fmaxf(fminf(up[i], limit), -limit);
    }
    return gate;
}

// Where a tile's rows of x and of the output are, counted in rows of either tensor.
struct TileRows {
    u64 first;
    u32 step, count;
};

// A warp writes 16 rows of a tile from `row` on. It holds BLOCKS blocks of each band, from `column` within it.
template <int BLOCKS>
DEVICE void write_product(const ProductParams& p, TileRows rows, u32 row, u32 column_tile, u32 column,
                          Floats<4> (&sums)[2 * BLOCKS]) {
    if (p.gated) {
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) sums[block] = swiglu(sums[block], sums[BLOCKS + block], p.limit);
    }
    const auto write = [&](auto* g_out) {
        const auto result = result_rows(g_out + rows.first * p.out_stride, rows.step * p.out_stride,
                                        row + lane_index() / 4, rows.count);
#pragma unroll
        for (int block = 0; block < 2 * BLOCKS; block += 2) {
            // The up band starts past the last column.
            const u32 first = p.band_start(column_tile, block / BLOCKS) + column + block % BLOCKS * 8;
            if (first < p.columns) result.store_tile(first, sums[block], sums[block + 1], first + 8 < p.columns);
        }
    };
    if (p.out_type == Element::BF16) write(static_cast<bf16*>(p.out));
    else if (p.out_type == Element::FP16) write(static_cast<fp16*>(p.out));
    else write(static_cast<fp32*>(p.out));
}
