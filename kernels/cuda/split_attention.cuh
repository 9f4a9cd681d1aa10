// Attention whose keys are dealt evenly to the parts of a grid, and what becomes of each part's results.
//
// The tiles of all sequences form one line, with a gap before each sequence for the cost of starting it. Part
// blockIdx.y takes an equal stretch of the line, so it has pieces of one or more sequences. The kernels read the
// lengths and the host does not, so a launch that was captured in a graph stays right and balanced when they change.
#pragma once

#include "online_softmax.cuh"
#include "tensor_core.cuh"

constexpr int VALUE_WIDTH = 512;
// A sequence's queries and results move about as many bytes as this many keys.
constexpr int OVERHEAD_KEYS = 128;

// The parts that share a sequence.
struct alignas(8) Span {
    u32 first, last;

    // Only a part's first and last pieces can be shared, so it has two places for results that await the others'.
    DEVICE u32 place(u32 part) const { return 2 * part + (part == first); }
};

// A row is one head of one query, and all rows of a sequence share its keys.
template <class T> struct SplitParams {
    const T* q;             // [batch * rows, key width]
    const float* sinks;     // [rows], or null
    T* out;                 // [batch * rows, 512]
    float* lse;             // [batch * rows]
    float* part_out;        // [2 * parts, rows, 512], not normalised
    Softmax* part_softmax;  // [2 * parts, rows]
    Span* spans;            // [batch]
    u64 q_stride, out_stride;
    u32 batch, rows;
    float scale_log2;       // the factor from products to logits in base 2
    float value_scale;

    // The factor from a row's weighted values to its output.
    DEVICE float normalizer(Softmax total, u32 row) const {
        return value_scale * total.inverse_sum(sinks && row < rows ? sinks[row] : minus_infinity());
    }
};

struct Piece {
    u32 sequence, length;
    u32 first_key, end_key;
    Span span;
};

// A walk through a part's pieces. `Keys` has `length(sequence)`.
template <int TILE_KEYS, class Keys> struct Schedule {
    static constexpr int OVERHEAD = OVERHEAD_KEYS / TILE_KEYS;

    const Keys& keys;
    const u32 batch;
    u32 share;            // of the line, in tiles
    u32 sequence, start;  // the next sequence, and its place on the line

    // An empty sequence has a tile too, since its output must be written.
    DEVICE static u32 cost(u32 length) { return OVERHEAD + max(divide_up(length, TILE_KEYS), 1u); }

    // The work of a whole warp.
    DEVICE static Schedule of_own_part(const Keys& keys, u32 batch) {
        u32 total = 0, sequence = 0, start = 0;
#pragma unroll 1
        for (u32 index = lane_index(); index < batch; index += WARP) total += cost(keys.length(index));
        const u32 share = divide_up(__reduce_add_sync(ALL_LANES, total), gridDim.y);
        // Passes the sequences that end before this part, 32 at a time.
#pragma unroll 1
        for (u32 passed = WARP; passed == WARP && sequence < batch; sequence += passed) {
            const u32 index = sequence + lane_index(), own = index < batch ? cost(keys.length(index)) : 0;
            const bool is_before = start + running_sum(own) <= blockIdx.y * share;
            passed = __popc(__ballot_sync(ALL_LANES, is_before));
            start += __reduce_add_sync(ALL_LANES, is_before ? own : 0);
        }
        return {keys, batch, share, sequence, start};
    }

    DEVICE bool next(Piece& piece) {
        const u32 begin = blockIdx.y * share, first_tile = start + OVERHEAD;
        if (sequence >= batch || first_tile >= begin + share) return false;
        const u32 length = keys.length(sequence);
        start += cost(length);
        piece = {sequence++, length, (max(begin, first_tile) - first_tile) * TILE_KEYS,
                 min(length, (min(start, begin + share) - first_tile) * TILE_KEYS),
                 {first_tile / share, (start - 1) / share}};
        return true;
    }
};

// A warp writes 16 rows from `first_row` on, and its blocks of channels from `first_channel` on.
template <class T, int BLOCKS>
DEVICE void write_piece(const SplitParams<T>& p, const Piece& piece, u32 first_row, u32 first_channel,
                        Floats<4> (&output)[BLOCKS], const TwoRows& softmax) {
    const u32 rows[2] = {first_row + lane_index() / 4, first_row + lane_index() / 4 + 8};
    const bool is_whole = piece.span.first == piece.span.last;
    const u64 base = u64(is_whole ? piece.sequence : piece.span.place(blockIdx.y)) * p.rows;
    if (first_channel == 0 && threadIdx.x % 4 == 0) {
        if (rows[0] == 0 && piece.first_key == 0) p.spans[piece.sequence] = piece.span;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (rows[half] >= p.rows) break;
            if (is_whole) p.lse[base + rows[half]] = softmax.rows[half].natural_lse();
            else p.part_softmax[base + rows[half]] = softmax.rows[half];
        }
    }
    const auto write = [&](auto* g_rows, u64 stride) {
        const auto result = result_rows(g_rows + base * stride + first_channel, stride, rows[0], p.rows);
#pragma unroll
        for (int block = 0; block < BLOCKS; block += 2) result.store_tile(8 * block, output[block], output[block + 1]);
    };
    if (!is_whole) return write(p.part_out, VALUE_WIDTH);
    scale_rows(output, {{p.normalizer(softmax.rows[0], rows[0]), p.normalizer(softmax.rows[1], rows[1])}});
    write(p.out, p.out_stride);
}
