// Attention on sm_80 in which each cache entry is the key, and its first 512 channels the value, of every head.
//
// A block takes 16, 32 or 64 rows and one part of the keys. Tiles of 32 keys pass through a three-stage cp.async
// ring; an FP8 tile is then expanded beside it. A team of 2 or 4 warps owns 16 rows, and each member owns a slice of
// the channels, so queries and outputs stay in registers. Members add up their partial logits through shared memory,
// run the same online softmax, and multiply the weights into their own slice of the values.
#pragma once

#include "cache_formats.cuh"
#include "split_attention.cuh"

constexpr int TILE_KEYS = 32;
constexpr int LOGIT_BLOCKS = TILE_KEYS / 8;
constexpr int STAGES = 3;
constexpr int TEAM_ROWS = 16;
constexpr int SLOT_BYTES = TILE_KEYS * 576 * 2;  // of the widest tile

template <int WARPS> struct AttentionShared {
    char ring[STAGES * SLOT_BYTES];
    float partial_logits[WARPS][LOGIT_BLOCKS][WARP][4];
    float masks[STAGES][TILE_KEYS];  // -inf for a key that is absent, and so all zeros
    // Warp 0 walks the schedule here, since the widest variant has no register to spare.
    u32 share, sequence, start, has_piece;
    Piece piece;
};

extern __shared__ __align__(128) char s_dynamic[];

template <class T, class Format, class Keys, int TEAMS, int MEMBERS> struct Attention {
    static constexpr int THREADS = TEAMS * MEMBERS * WARP;
    static constexpr int ROWS = TEAMS * TEAM_ROWS;
    static constexpr int ENTRY_BYTES = 2 * Format::WIDTH;
    static constexpr int KEY_STEPS = Format::WIDTH / MEMBERS / 16;
    static constexpr int SLICE = VALUE_WIDTH / MEMBERS;
    static constexpr int STAGE_BYTES = TILE_KEYS * (Format::IS_FP8 ? STAGED_BYTES : ENTRY_BYTES);
    static constexpr int EXPANDED = (STAGES - 1) * SLOT_BYTES;  // where an FP8 tile is expanded to
    static_assert(!Format::IS_FP8 || STAGES * STAGE_BYTES <= EXPANDED);
    static_assert(ROWS * ENTRY_BYTES <= (STAGES - 1) * SLOT_BYTES, "the queries borrow the ring after tile 0");

    const SplitParams<T>& p;
    const Keys& keys;
    AttentionShared<TEAMS * MEMBERS>& shared = *reinterpret_cast<AttentionShared<TEAMS * MEMBERS>*>(s_dynamic);
    const Piece& piece = shared.piece;
    const u32 lane = lane_index(), warp = warp_index(), team = warp / MEMBERS, member = warp % MEMBERS;
    const u32 team_row = blockIdx.x * ROWS + team * TEAM_ROWS;

    Matrices q[KEY_STEPS];
    Floats<4> output[SLICE / 8];
    TwoRows softmax;

    // Tiles are counted from the piece's first.
    DEVICE u32 first_key(u32 count) const { return piece.first_key + count * TILE_KEYS; }

    DEVICE Slot locate(u32 count, u32 entry) const {
        const Slot at = keys.locate(piece.sequence, first_key(count) + entry, piece.end_key);
        if (Keys::HAS_GAPS) shared.masks[count % STAGES][entry] = at.slot >= 0 ? 0.0f : minus_infinity();
        return at;
    }

    // Always commits one group, so that the count of groups in flight is the same in every round.
    DEVICE void fetch_tile(u32 count) const {
        const u32 s_stage = shared_address(shared.ring) + count % STAGES * STAGE_BYTES;
        if (first_key(count) < piece.end_key) {
            if constexpr (Format::IS_FP8) {
#pragma unroll
                for (int first = 0; first < TILE_KEYS; first += THREADS / 8) {
                    const u32 entry = first + threadIdx.x / 8;
                    Format::stage(s_stage + entry * STAGED_BYTES, locate(count, entry));
                }
            } else {
                fetch_rows<TILE_KEYS, ENTRY_BYTES, THREADS>(s_stage, [&](u32 entry) -> RowSource {
                    const Slot at = locate(count, entry);
                    return {at.cache + at.slot * ENTRY_BYTES, at.slot >= 0};
                });
            }
        }
        commit_copies();
    }

    // Gives the address of the stage's tile in T.
    DEVICE u32 expand_tile(u32 stage) const {
        if constexpr (Format::IS_FP8) {
#pragma unroll 1
            for (u32 entry = threadIdx.x / 8; entry < TILE_KEYS; entry += THREADS / 8) {
                char* const s_chunk = shared.ring + EXPANDED + swizzled<ENTRY_BYTES>(entry, threadIdx.x % 8);
                Format::template expand<T>(shared.ring + stage * STAGE_BYTES + entry * STAGED_BYTES,
                                           [&](int run, Words<4> chunk) { store_words(s_chunk + run * 128, chunk); });
            }
            __syncthreads();
        }
        return shared_address(shared.ring) + (Format::IS_FP8 ? EXPANDED : stage * STAGE_BYTES);
    }

    // Brings the queries into registers, and leaves the first two tiles in flight.
    DEVICE void start() {
        const u32 s_queries = shared_address(shared.ring) + SLOT_BYTES;
        fetch_rows<ROWS, ENTRY_BYTES, THREADS>(s_queries, [&](u32 entry) -> RowSource {
            const u32 row = blockIdx.x * ROWS + entry;
            return {p.q + (u64(piece.sequence) * p.rows + row) * p.q_stride, row < p.rows};
        });
        commit_copies();
        fetch_tile(0);
        wait_for_copies<1>();
        __syncthreads();
        const Walk<ENTRY_BYTES> walk(s_queries, team * TEAM_ROWS + lane % 16, member * 2 * KEY_STEPS + lane / 16);
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) q[step] = load_matrices(walk.at(step));
        __syncthreads();
        fetch_tile(1);
    }

    // This member's channels of queries * keys.
    DEVICE void publish_partial_logits(u32 s_tile) const {
        const Walk<ENTRY_BYTES> walk(s_tile, lane / 16 * 8 + lane % 8, member * 2 * KEY_STEPS + lane / 8 % 2);
        Floats<4> logits[LOGIT_BLOCKS] = {};
        multiply_by_rows<T>(logits, q, walk);
#pragma unroll
        for (int block = 0; block < LOGIT_BLOCKS; ++block) {
            store(shared.partial_logits[warp][block][lane], logits[block]);
        }
    }

    // Scaled and masked. Every member adds in the same order, and so gets the same bits.
    DEVICE void gather_logits(Floats<4> (&tile)[LOGIT_BLOCKS], u32 count) const {
#pragma unroll
        for (int block = 0; block < LOGIT_BLOCKS; ++block) {
            tile[block] = load<4>(shared.partial_logits[team * MEMBERS][block][lane]);
#pragma unroll
            for (int other = 1; other < MEMBERS; ++other) {
                add_scaled(tile[block], 1.0f, load<4>(shared.partial_logits[team * MEMBERS + other][block][lane]));
            }
        }
        if constexpr (Keys::HAS_GAPS) {
#pragma unroll
            for (int block = 0; block < LOGIT_BLOCKS; ++block) {
                const Floats<2> masks = load<2>(&shared.masks[count % STAGES][block * 8 + lane % 4 * 2]);
#pragma unroll
                for (int i = 0; i < 4; ++i) tile[block][i] = fmaf(tile[block][i], p.scale_log2, masks[i % 2]);
            }
        } else {
            const u32 row = team_row + lane / 4, ahead = piece.length - first_key(count);
            scale_and_mask(tile, p.scale_log2, {keys.visible(ahead, row), keys.visible(ahead, row + 8)});
        }
    }

    DEVICE void attend() {
        // A team without rows still copies and meets the barriers. The vote shows the compiler that lanes agree.
        const bool has_rows = __any_sync(ALL_LANES, team_row < p.rows);
        softmax = {};
#pragma unroll
        for (auto& block : output) block = {};
        start();
        for (u32 count = 0; first_key(count) < piece.end_key; ++count) {
            // After the barrier this tile has landed, and the last tile's stage and partial logits are free.
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fetch_tile(count + STAGES - 1);
            const u32 s_tile = expand_tile(count % STAGES);
            if (has_rows) publish_partial_logits(s_tile);
            __syncthreads();
            if (!has_rows) continue;
            Floats<4> tile[LOGIT_BLOCKS];
            gather_logits(tile, count);
            apply_decay(output, softmax.weigh(tile));
            add_weighted_rows<T>(output, tile, Walk<ENTRY_BYTES>(s_tile, lane % 16, member * (SLICE / 8) + lane / 16));
        }
        softmax.complete();
        write_piece(p, piece, team_row, member * SLICE, output, softmax);
    }

    DEVICE void keep(Schedule<TILE_KEYS, Keys> schedule) const {
        shared.has_piece = schedule.next(shared.piece);
        shared.share = schedule.share, shared.sequence = schedule.sequence, shared.start = schedule.start;
    }

    DEVICE void run() {
        if (warp == 0) {
            const auto schedule = Schedule<TILE_KEYS, Keys>::of_own_part(keys, p.batch);
            if (lane == 0) keep(schedule);
        }
        while (true) {
            __syncthreads();
            if (!shared.has_piece) return;
            attend();
            __syncthreads();
            if (threadIdx.x == 0) keep({keys, p.batch, shared.share, shared.sequence, shared.start});
        }
    }
};

template <class T, class Keys> struct Params {
    SplitParams<T> split;
    Keys keys;
};

#define ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, ROWS, MEMBERS)                            \
    extern "C" __global__ void __launch_bounds__(ROWS / TEAM_ROWS * MEMBERS * WARP, 1)   \
        NAME##_rows##ROWS##_##T(const Params<T, KEYS> p) {                               \
        Attention<T, FORMAT, KEYS, ROWS / TEAM_ROWS, MEMBERS>{p.split, p.keys}.run();    \
    }

// The narrowest block, which memory bounds, and the widest, which the tensor cores do.
#define ATTENTION_ENTRIES(NAME, T, FORMAT, KEYS)  \
    ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, 16, 4) \
    ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, 64, 2)
