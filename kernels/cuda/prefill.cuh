// Shared by the two prefill kernels: which queries a block takes, their causal mask, and the epilogue.
#pragma once

#include "online_softmax.cuh"
#include "segments.cuh"
#include "tensor_core.cuh"

constexpr int QK_HEAD_DIM = 192;
constexpr int V_HEAD_DIM = 128;
constexpr int BLOCK_QUERIES = 128;

template <class T> struct PrefillParams {
    const int* q_starts;  // [batch + 1]
    const int* k_starts;  // [batch + 1]
    T* out;               // [queries, heads, 128]
    float* lse;           // [queries, heads]
    u64 out_stride;
    u32 batch, heads, causal;
    float scale_log2;
};

// Up to 128 queries of one sequence, for head blockIdx.y.
template <class T> struct QueryBlock {
    const PrefillParams<T>& p;
    // Late queries see the most keys, so their blocks start first.
    const SegmentTile tile = find_tile<BLOCK_QUERIES>(p.q_starts, p.batch, gridDim.x - 1 - blockIdx.x);
    const u32 first_key = p.k_starts[tile.segment], keys = p.k_starts[tile.segment + 1] - first_key;

    // The number of keys that query `row` of the block sees. The mask is aligned to the bottom right: the last query
    // sees all keys, and those before the first query are a cached prefix.
    DEVICE int visible(u32 row) const {
        return p.causal ? min(int(keys - tile.size + tile.first + row + 1), int(keys)) : keys;
    }

    template <int BLOCKS> DEVICE void mask(Floats<4> (&logits)[BLOCKS], u32 warp_row, int key) const {
        const u32 row = warp_row + lane_index() / 4;
        if (key + 8 * BLOCKS <= visible(warp_row)) scale_rows(logits, {{p.scale_log2, p.scale_log2}});
        else scale_and_mask(logits, p.scale_log2, {visible(row) - key, visible(row + 8) - key});
    }

    // Normalises and writes a warp's 16 rows.
    DEVICE void write(u32 warp_row, Floats<4> (&output)[V_HEAD_DIM / 8], OnlineSoftmax softmax) const {
        static_assert(V_HEAD_DIM % 16 == 0, "store_tile writes two n8 blocks at a time");
        const u32 row = tile.first + warp_row + lane_index() / 4;
        const u64 first = u64(tile.start) * p.heads + blockIdx.y;
        const auto result = output_rows(p.out + first * p.out_stride, p.heads * p.out_stride, row, tile.size);
        softmax.reduce_sums();
        scale_rows(output, {{softmax.rows[0].inverse_sum(), softmax.rows[1].inverse_sum()}});
#pragma unroll
        for (int block = 0; block < V_HEAD_DIM / 8; block += 2) {
            result.store_tile(8 * block, output[block], output[block + 1]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (result.exist[half]) p.lse[first + u64(row + 8 * half) * p.heads] = softmax.rows[half].natural_lse();
        }
    }
};
