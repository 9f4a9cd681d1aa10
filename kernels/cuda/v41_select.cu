// v41/blocks and v41/topk: the two levels of V4.1's selection. Each fills a float32 row for radix_select.cuh.
//
//   Bytes     v41/blocks reads an element per score. v41/topk reads only the scores of its listed blocks.
//   FLOPs     About 10 per block or listed score in each of six passes, and one per score for the maxima.
//   Limit     Memory for the maxima of many rows; otherwise the instruction rate of one SM.
//   Schedule  One block takes each row. Until the selection starts, its counters stage the scores for the maxima.

#include "radix_select.cuh"

struct LevelParams {
    const char* scores;     // [rows, width]
    const int* lengths;     // [rows]
    const int* row_starts;  // [rows], or null for zeros
    const int* blocks;      // v41/topk: [rows, listed], with -1 for none
    u64 row_bytes;
    u32 block_size, listed;
    Element type;
    u32 element_bytes;
    // Its `scores` are a workspace, for the part of a row that shared memory cannot hold.
    Params<float> selection;

    DEVICE u32 start() const { return row_starts ? row_starts[blockIdx.x] : 0; }
    DEVICE const char* row() const { return scores + blockIdx.x * row_bytes; }
};

using RowSelection = Selection<float, OneBlock>;

// Writes the `value` of each index from `begin` to `end`.
template <class Value> DEVICE void fill(const RowSelection& row, u32 begin, u32 end, Value value) {
    const u32 first_cached = row.first_cached * RowSelection::N;
#pragma unroll 4
    for (u32 index = begin + threadIdx.x; index < end; index += THREADS) {
        const float own = value(index);
        if (index < first_cached) const_cast<float*>(row.g_row)[index] = own;
        else row.s_cached[index - first_cached] = own;
    }
}

// Completes the row's last vector, and leaves the counters as the selection needs them.
DEVICE void finish_row(const RowSelection& row) {
    fill(row, row.length, row.vectors * RowSelection::N, [](u32) { return minus_infinity(); });
    row.clear_counters();
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) v41_blocks(const LevelParams p) {
    constexpr u32 STAGE_BYTES = sizeof(Scratch<1>::counters) / 2;
    const u32 start = p.start(), length = p.lengths[blockIdx.x], blocks = ceil_div(length, p.block_size);
    const RowSelection row{p.selection, 0, blocks};
    // A stage starts and ends on whole vectors of the row.
    const u32 stage_blocks = (STAGE_BYTES - 16) / (p.block_size * p.element_bytes);
    const auto first_byte = [&](u32 block) { return (start + min(block * p.block_size, length)) * p.element_bytes; };
    const auto stage_of = [&](u32 first) {
        return reinterpret_cast<char*>(row.scratch.counters) + first / stage_blocks % 2 * STAGE_BYTES;
    };
    const auto fetch = [&](u32 first) {
        const u32 begin = first_byte(first) / 16 * 16, end = first < blocks ? first_byte(first + stage_blocks) : 0;
#pragma unroll 1
        for (u32 byte = begin + 16 * threadIdx.x; byte < end; byte += 16 * THREADS) {
            copy_async(shared_address(stage_of(first) + (byte - begin)), p.row() + byte, min(end - byte, 16));
        }
        commit_copies();
    };
    fetch(0);
#pragma unroll 1
    for (u32 first = 0; first < blocks; first += stage_blocks) {
        // After the barrier this stage has landed, and the other one is free.
        wait_for_copies<0>();
        __syncthreads();
        fetch(first + stage_blocks);
        const char* const s_scores = stage_of(first) + first_byte(first) % 16;
        fill(row, first, min(first + stage_blocks, blocks), [&](u32 block) {
            if (block + 1 == blocks) return -minus_infinity();
            float best = minus_infinity();
            // Lanes whose blocks start in the same bank start at different scores.
            u32 score = lane_index() * p.block_size / WARP;
#pragma unroll 1
            for (u32 step = 0; step < p.block_size; ++step) {
                best = fmaxf(best, element_at(s_scores, p.type, (block - first) * p.block_size + score));
                score = score + 1 == p.block_size ? 0 : score + 1;
            }
            return best;
        });
    }
    __syncthreads();
    finish_row(row);
    row.select([](u32 block) { return block; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) v41_topk(const LevelParams p) {
    const u32 start = p.start(), length = p.lengths[blockIdx.x];
    const int* const g_blocks = p.blocks + u64(blockIdx.x) * p.listed;
    // A block of -1 has keys past every length.
    const auto key_of = [&](u32 index) { return g_blocks[index / p.block_size] * p.block_size + index % p.block_size; };
    const RowSelection row{p.selection, 0, p.listed * p.block_size};
    fill(row, 0, row.length, [&](u32 index) {
        const u32 key = key_of(index);
        return key < length ? element_at(p.row(), p.type, start + key) : minus_infinity();
    });
    finish_row(row);
    row.select(key_of);
}
