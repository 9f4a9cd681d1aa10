// Absorbed MLA on sm_80, which is MQA: for every head, a KV entry is the key and its first 512 channels are the value.
//
// A block takes 16, 32 or 64 rows and one part of the keys. Tiles of 32 keys pass through a three-stage cp.async
// pipeline, and an FP8 tile is then dequantised into a buffer beside it. The warps form a WARPS_M x WARPS_N grid. Each
// row of the grid owns 16 query rows, and each of its 2 or 4 warps owns a slice of the channels, so Q and O stay in
// registers. Those warps add up their partial logits through shared memory, run the same online softmax, and multiply
// the probabilities by their own slice of V.
#pragma once

#include "kv_formats.cuh"
#include "split_attention.cuh"

constexpr int TILE_KEYS = 32;
constexpr int LOGIT_BLOCKS = TILE_KEYS / 8;
constexpr int STAGES = 3;
constexpr int MMA_M = 16;
constexpr int SLOT_BYTES = TILE_KEYS * 576 * 2;  // of the widest tile
static_assert(TILE_KEYS % 16 == 0, "the keys of a tile are the K of m16n8k16 in P V");
static_assert(STAGES == 3, "the prologue prefetches exactly two tiles");

template <int WARPS> struct AttentionShared {
    char buffers[STAGES * SLOT_BYTES];
    float partial_logits[WARPS][LOGIT_BLOCKS][WARP][4];
    float masks[STAGES][TILE_KEYS];  // -inf for an absent key, whose row is zero-filled
    // The scheduler's state is kept here, because the widest variant has no register to spare.
    u32 part_tiles, sequence, start, has_split;
    KvSplit split;
};

extern __shared__ __align__(128) char s_dynamic[];

template <class T, class Format, class Keys, int WARPS_M, int WARPS_N> struct Attention {
    static constexpr int THREADS = WARPS_M * WARPS_N * WARP;
    static constexpr int ROWS = WARPS_M * MMA_M;
    static constexpr int ENTRY_BYTES = 2 * Format::WIDTH;
    static constexpr int KEY_STEPS = Format::WIDTH / WARPS_N / 16;
    static constexpr int SLICE = V_HEAD_DIM / WARPS_N;
    static constexpr int STAGE_BYTES = TILE_KEYS * (Format::IS_FP8 ? STAGED_BYTES : ENTRY_BYTES);
    static constexpr int DEQUANTIZED = (STAGES - 1) * SLOT_BYTES;  // the offset of the dequantised FP8 tile
    static_assert(Format::WIDTH >= V_HEAD_DIM, "the value is a prefix of the KV entry");
    static_assert(Format::WIDTH % (WARPS_N * 16) == 0, "each warp takes whole k16 steps of Q K^T");
    static_assert(V_HEAD_DIM % (WARPS_N * 16) == 0, "each warp takes whole ldmatrix.x4 columns of V");
    static_assert(TILE_KEYS % (THREADS / 8) == 0, "eight threads copy each KV entry, with no bounds check");
    static_assert(TILE_KEYS * ENTRY_BYTES <= SLOT_BYTES, "a tile must fit its pipeline stage");
    static_assert(!Format::IS_FP8 || STAGES * STAGE_BYTES <= DEQUANTIZED,
                  "the FP8 stages overlap the dequantised tile");
    static_assert(sizeof(AttentionShared<WARPS_M * WARPS_N>) <= SM80_SHARED_BYTES,
                  "the block exceeds an SM's shared memory");
    static_assert(ROWS * ENTRY_BYTES <= (STAGES - 1) * SLOT_BYTES, "Q is staged in the buffers after tile 0");

    const SplitParams<T>& p;
    const Keys& keys;
    AttentionShared<WARPS_M * WARPS_N>& shared = *reinterpret_cast<AttentionShared<WARPS_M * WARPS_N>*>(s_dynamic);
    const KvSplit& split = shared.split;
    const u32 lane = lane_index(), warp = warp_index(), warp_m = warp / WARPS_N, warp_n = warp % WARPS_N;
    const u32 first_row = blockIdx.x * ROWS + warp_m * MMA_M;

    Matrices q[KEY_STEPS];
    Floats<4> output[SLICE / 8];
    OnlineSoftmax softmax;

    // `count` numbers the tiles from the start of the split.
    DEVICE u32 first_key(u32 count) const { return split.first_key + count * TILE_KEYS; }

    DEVICE Slot locate(u32 count, u32 entry) const {
        const Slot at = keys.locate(split.sequence, first_key(count) + entry, split.end_key);
        if (Keys::HAS_GAPS) shared.masks[count % STAGES][entry] = at.slot >= 0 ? 0.0f : minus_infinity();
        return at;
    }

    // Always commits one group, so that the same number of groups is in flight in every iteration.
    DEVICE void fetch_tile(u32 count) const {
        const u32 s_stage = shared_address(shared.buffers) + count % STAGES * STAGE_BYTES;
        if (first_key(count) < split.end_key) {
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

    // Returns the shared-memory address of the stage's tile in type T.
    DEVICE u32 dequantize_tile(u32 stage) const {
        if constexpr (Format::IS_FP8) {
#pragma unroll 1
            for (u32 entry = threadIdx.x / 8; entry < TILE_KEYS; entry += THREADS / 8) {
                char* const s_chunk = shared.buffers + DEQUANTIZED + swizzled<ENTRY_BYTES>(entry, threadIdx.x % 8);
                Format::template dequantize<T>(shared.buffers + stage * STAGE_BYTES + entry * STAGED_BYTES,
                                               [&](int i, Words<4> chunk) { store_words(s_chunk + i * 128, chunk); });
            }
            __syncthreads();
        }
        return shared_address(shared.buffers) + (Format::IS_FP8 ? DEQUANTIZED : stage * STAGE_BYTES);
    }

    // The prologue: loads Q into registers, and leaves the first two tiles in flight.
    DEVICE void start() {
        const u32 s_queries = shared_address(shared.buffers) + SLOT_BYTES;
        fetch_rows<ROWS, ENTRY_BYTES, THREADS>(s_queries, [&](u32 entry) -> RowSource {
            const u32 row = blockIdx.x * ROWS + entry;
            return {p.q + (u64(split.sequence) * p.rows + row) * p.q_stride, row < p.rows};
        });
        commit_copies();
        fetch_tile(0);
        wait_for_copies<1>();
        __syncthreads();
        const Ldmatrix<ENTRY_BYTES> address(s_queries, warp_m * MMA_M + lane % 16, warp_n * 2 * KEY_STEPS + lane / 16);
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) q[step] = load_matrices(address.at(step));
        __syncthreads();
        fetch_tile(1);
    }

    // Computes Q K^T over this warp's slice of the channels.
    DEVICE void publish_partial_logits(u32 s_tile) const {
        const Ldmatrix<ENTRY_BYTES> address(s_tile, lane / 16 * 8 + lane % 8, warp_n * 2 * KEY_STEPS + lane / 8 % 2);
        Floats<4> logits[LOGIT_BLOCKS] = {};
        gemm_qk<T>(logits, q, address);
#pragma unroll
        for (int block = 0; block < LOGIT_BLOCKS; ++block) {
            store(shared.partial_logits[warp][block][lane], logits[block]);
        }
    }

    // Sums, scales and masks the partial logits. Every warp adds in the same order, and so gets the same bits.
    DEVICE void gather_logits(Floats<4> (&tile)[LOGIT_BLOCKS], u32 count) const {
#pragma unroll
        for (int block = 0; block < LOGIT_BLOCKS; ++block) {
            tile[block] = load<4>(shared.partial_logits[warp_m * WARPS_N][block][lane]);
#pragma unroll
            for (int other = 1; other < WARPS_N; ++other) {
                add_scaled(tile[block], 1.0f, load<4>(shared.partial_logits[warp_m * WARPS_N + other][block][lane]));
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
            const u32 row = first_row + lane / 4, ahead = split.length - first_key(count);
            scale_and_mask(tile, p.scale_log2, {keys.visible(ahead, row), keys.visible(ahead, row + 8)});
        }
    }

    DEVICE void attend() {
        // A warp without rows still copies and joins the barriers. The vote tells the compiler that this is uniform.
        const bool has_rows = __any_sync(FULL_MASK, first_row < p.rows);
        softmax = {};
#pragma unroll
        for (auto& block : output) block = {};
        start();
        for (u32 count = 0; first_key(count) < split.end_key; ++count) {
            // After the barrier this tile has landed, and the last tile's stage and partial logits are free.
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fetch_tile(count + STAGES - 1);
            const u32 s_tile = dequantize_tile(count % STAGES);
            if (has_rows) publish_partial_logits(s_tile);
            __syncthreads();
            if (!has_rows) continue;
            Floats<4> tile[LOGIT_BLOCKS];
            gather_logits(tile, count);
            rescale_output(output, softmax.exponentiate(tile));
            gemm_pv<T>(output, tile, Ldmatrix<ENTRY_BYTES>(s_tile, lane % 16, warp_n * (SLICE / 8) + lane / 16));
        }
        softmax.reduce_sums();
        write_split(p, split, first_row, warp_n * SLICE, output, softmax);
    }

    DEVICE void save(Scheduler<TILE_KEYS, Keys> scheduler) const {
        shared.has_split = scheduler.next(shared.split);
        shared.part_tiles = scheduler.part_tiles, shared.sequence = scheduler.sequence, shared.start = scheduler.start;
    }

    DEVICE void run() {
        if (warp == 0) {
            const auto scheduler = Scheduler<TILE_KEYS, Keys>::for_this_part(keys, p.batch);
            if (lane == 0) save(scheduler);
        }
        while (true) {
            __syncthreads();
            if (!shared.has_split) return;
            attend();
            __syncthreads();
            if (threadIdx.x == 0) save({keys, p.batch, shared.part_tiles, shared.sequence, shared.start});
        }
    }
};

template <class T, class Keys> struct Params {
    SplitParams<T> common;
    Keys keys;
};

#define ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, ROWS, WARPS_N)                      \
    extern "C" __global__ void __launch_bounds__(ROWS / MMA_M * WARPS_N * WARP, 1) \
        NAME##_rows##ROWS##_##T(const Params<T, KEYS> p) {                         \
        Attention<T, FORMAT, KEYS, ROWS / MMA_M, WARPS_N>{p.common, p.keys}.run(); \
    }

// The smallest block, which is memory-bound, and the largest, which is compute-bound.
#define ATTENTION_ENTRIES(NAME, T, FORMAT, KEYS)  \
    ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, 16, 4) \
    ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, 64, 2)
