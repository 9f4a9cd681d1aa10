// Split-KV attention: the tile scheduler that divides the keys evenly among the parts of a grid, and the epilogue.
//
// The scheduler lays all sequences' tiles end to end, with a gap before each sequence for its fixed overhead. Part
// blockIdx.y takes an equal share of that line, and so gets a split of one or more sequences. Only the kernels read the
// lengths, so a launch that was captured in a CUDA graph stays correct and balanced when they change.
#pragma once

#include "online_softmax.cuh"
#include "tensor_core.cuh"

constexpr int V_HEAD_DIM = 512;
// A sequence's queries and results move about as many bytes as this many keys.
constexpr int OVERHEAD_KEYS = 128;

// The parts that share a sequence.
struct alignas(8) PartRange {
    u32 first, last;

    // Only a part's first and last splits can be partial, so each part has two buffers for partial results.
    DEVICE u32 split_index(u32 part) const { return 2 * part + (part == first); }
};

// A row is one head of one query, and all rows of a sequence share its keys.
template <class T> struct SplitParams {
    const T* q;             // [batch * rows, key width]
    const float* sinks;     // [rows], or null
    T* out;                 // [batch * rows, 512]
    float* lse;             // [batch * rows]
    float* part_out;        // [2 * parts, rows, 512], not normalised
    Softmax* part_softmax;  // [2 * parts, rows]
    PartRange* spans;       // [batch]
    u64 q_stride, out_stride;
    u32 batch, rows;
    float scale_log2;       // the softmax scale times log2(e)
    float value_scale;

    // The factor that turns a row's accumulator into its output.
    DEVICE float normalizer(Softmax total, u32 row) const {
        return value_scale * total.inverse_sum(sinks && row < rows ? sinks[row] : minus_infinity());
    }
};

struct KvSplit {
    u32 sequence, length;
    u32 first_key, end_key;
    PartRange parts;
};

// Iterates over one part's splits. `Keys` must have `length(sequence)`.
template <int TILE_KEYS, class Keys> struct Scheduler {
    static constexpr int OVERHEAD = OVERHEAD_KEYS / TILE_KEYS;
    static_assert(OVERHEAD_KEYS % TILE_KEYS == 0, "the scheduler counts the overhead in whole tiles");

    const Keys& keys;
    const u32 batch;
    u32 part_tiles;       // each part's share of the line
    u32 sequence, start;  // the next sequence, and its offset on the line

    // An empty sequence has a tile too, since its output must be written.
    DEVICE static u32 cost(u32 length) { return OVERHEAD + max(ceil_div(length, TILE_KEYS), 1u); }

    // One whole warp must call this.
    DEVICE static Scheduler for_this_part(const Keys& keys, u32 batch) {
        u32 total = 0, sequence = 0, start = 0;
#pragma unroll 1
        for (u32 index = lane_index(); index < batch; index += WARP) total += cost(keys.length(index));
        const u32 part_tiles = ceil_div(__reduce_add_sync(FULL_MASK, total), gridDim.y);
        // Skips the sequences that end before this part, 32 at a time.
#pragma unroll 1
        for (u32 passed = WARP; passed == WARP && sequence < batch; sequence += passed) {
            const u32 index = sequence + lane_index(), own = index < batch ? cost(keys.length(index)) : 0;
            const bool is_before = start + warp_inclusive_sum(own) <= blockIdx.y * part_tiles;
            passed = __popc(__ballot_sync(FULL_MASK, is_before));
            start += __reduce_add_sync(FULL_MASK, is_before ? own : 0);
        }
        return {keys, batch, part_tiles, sequence, start};
    }

    DEVICE bool next(KvSplit& split) {
        const u32 begin = blockIdx.y * part_tiles, first_tile = start + OVERHEAD;
        if (sequence >= batch || first_tile >= begin + part_tiles) return false;
        const u32 length = keys.length(sequence);
        start += cost(length);
        split = {sequence++, length, (max(begin, first_tile) - first_tile) * TILE_KEYS,
                 min(length, (min(start, begin + part_tiles) - first_tile) * TILE_KEYS),
                 {first_tile / part_tiles, (start - 1) / part_tiles}};
        return true;
    }
};

// A warp writes 16 rows from `first_row` on, and its blocks of channels from `first_channel` on.
template <class T, int BLOCKS>
DEVICE void write_split(const SplitParams<T>& p, const KvSplit& split, u32 first_row, u32 first_channel,
                        Floats<4> (&output)[BLOCKS], const OnlineSoftmax& softmax) {
    static_assert(BLOCKS % 2 == 0, "store_tile writes two n8 blocks at a time");
    const u32 rows[2] = {first_row + lane_index() / 4, first_row + lane_index() / 4 + 8};
    const bool is_whole = split.parts.first == split.parts.last;
    const u64 base = u64(is_whole ? split.sequence : split.parts.split_index(blockIdx.y)) * p.rows;
    if (first_channel == 0 && threadIdx.x % 4 == 0) {
        if (rows[0] == 0 && split.first_key == 0) p.spans[split.sequence] = split.parts;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (rows[half] >= p.rows) break;
            if (is_whole) p.lse[base + rows[half]] = softmax.rows[half].natural_lse();
            else p.part_softmax[base + rows[half]] = softmax.rows[half];
        }
    }
    const auto write = [&](auto* g_rows, u64 stride) {
        const auto result = output_rows(g_rows + base * stride + first_channel, stride, rows[0], p.rows);
#pragma unroll
        for (int block = 0; block < BLOCKS; block += 2) result.store_tile(8 * block, output[block], output[block + 1]);
    };
    if (!is_whole) return write(p.part_out, V_HEAD_DIM);
    scale_rows(output, {{p.normalizer(softmax.rows[0], rows[0]), p.normalizer(softmax.rows[1], rows[1])}});
    write(p.out, p.out_stride);
}
