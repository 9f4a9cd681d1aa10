// Shared by the GEMM kernels: their arguments, the rows and weights that a tile takes, and the epilogue.
#pragma once

#include "segments.cuh"
#include "tensor_core.cuh"

// The channels along K that share an FP8 scale. The tensor cores accumulate one K block at a time, and the kernel then
// scales that partial sum and adds it to a float32 accumulator.
constexpr int BLOCK_K = 128;
// Half of a tile's N. The two halves are consecutive weight rows, or the gate and the up rows of the same outputs.
constexpr int HALF_N = 64;
static_assert(BLOCK_K == 128, "the contract's FP8 scales cover 128 channels, as do the operands' fragments");
static_assert(BLOCK_K % HALF_N == 0, "half a tile must lie within one 128x128 block of weight scales");

struct GemmParams {
    const char* x;          // [rows, K]; without `offsets`, [rows, groups, K]
    const float* x_scales;  // [rows, k_blocks], if x is FP8; ue8m0 [rows, K / 32] in v41/matmul
    const char* w;          // [groups, weight rows, K]
    const void* w_scales;   // float [groups, weight rows / 128, k_blocks]; FP4: ue8m0 [groups, weight rows, K / 32]
    const int* offsets;     // [groups + 1]: where each group's rows start; null if every group has all rows
    void* out;              // [rows, columns], or [rows, groups, columns]
    u64 x_row_bytes, out_stride;  // from one row and group to the next
    u32 rows, groups, columns, k;
    u32 gated;              // whether the weight has `columns` gate rows and then as many up rows
    float limit;            // of SwiGLU's clamps
    Element out_type;
    u32 k_blocks;

    DEVICE u32 weight_rows() const { return gated ? 2 * columns : columns; }
    DEVICE u32 tile_columns() const { return gated ? HALF_N : 2 * HALF_N; }
    DEVICE u32 half_start(u32 column_tile, u32 half) const {
        return column_tile * tile_columns() + half * (gated ? columns : HALF_N);
    }

    // The FP8 scales, one for each K block, of the 128 weight rows that contain this half of the tile.
    DEVICE const float* block_scales(u32 group, u32 column_tile, u32 half) const {
        const u64 block = u64(group) * ceil_div(weight_rows(), BLOCK_K) + half_start(column_tile, half) / BLOCK_K;
        return static_cast<const float*>(w_scales) + block * k_blocks;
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

// A warp applies SwiGLU if asked, and writes 16 rows of a tile from `row` on. It holds BLOCKS n8 blocks of each half,
// from `column` within that half.
template <int BLOCKS>
DEVICE void epilogue(const GemmParams& p, TileRows rows, u32 row, u32 column_tile, u32 column,
                     Floats<4> (&acc)[2 * BLOCKS]) {
    static_assert(BLOCKS % 2 == 0, "store_tile writes two n8 blocks at a time");
    if (p.gated) {
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) acc[block] = swiglu(acc[block], acc[BLOCKS + block], p.limit);
    }
    const auto write = [&](auto* g_out) {
        const auto result = output_rows(g_out + rows.first * p.out_stride, rows.step * p.out_stride,
                                        row + lane_index() / 4, rows.count);
#pragma unroll
        for (int block = 0; block < 2 * BLOCKS; block += 2) {
            // The up half starts past the last column, so it is never stored.
            const u32 first = p.half_start(column_tile, block / BLOCKS) + column + block % BLOCKS * 8;
            if (first < p.columns) result.store_tile(first, acc[block], acc[block + 1], first + 8 < p.columns);
        }
    };
    if (p.out_type == Element::BF16) write(static_cast<bf16*>(p.out));
    else if (p.out_type == Element::FP16) write(static_cast<fp16*>(p.out));
    else write(static_cast<fp32*>(p.out));
}
