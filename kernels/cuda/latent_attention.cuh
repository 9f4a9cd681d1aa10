// Absorbed MLA on sm_80, which is MQA: for every head, a KV entry is the key and its first 512 channels are the value.
//
// A block takes 16, 32 or 64 rows and one part of the keys. Tiles of 32 keys pass through a cp.async pipeline of
// three stages, or of two on a GPU with 99 KiB of shared memory. An FP8 tile is then dequantised into a buffer beside
// it. The warps form a WARPS_M x WARPS_N grid. Each row of the grid owns 16 query rows, and each of its 2 or 4 warps
// owns a slice of the channels, so Q and O stay in registers. Those warps add up their partial logits through shared
// memory, run the same online softmax, and multiply the probabilities by their own slice of V.
#pragma once

#include "kv_formats.cuh"
#include "split_attention.cuh"

constexpr int TILE_KEYS = 32;
constexpr int LOGIT_BLOCKS = TILE_KEYS / 8;
constexpr int MAX_STAGES = 3;
constexpr int MMA_M = 16;
constexpr int SLOT_BYTES = TILE_KEYS * 576 * 2;  // of the widest tile
static_assert(TILE_KEYS % 16 == 0, "the keys of a tile are the K of m16n8k16 in P V");
static_assert(MAX_STAGES == 3, "the prologue prefetches at most two tiles");

template <int WARPS> struct alignas(128) AttentionShared {
    float partial_logits[WARPS][LOGIT_BLOCKS][WARP][4];
    float masks[MAX_STAGES][TILE_KEYS];  // -inf for an absent key, whose row is zero-filled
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
    static_assert(Format::WIDTH >= V_HEAD_DIM, "the value is a prefix of the KV entry");
    static_assert(Format::WIDTH % (WARPS_N * 16) == 0, "each warp takes whole k16 steps of Q K^T");
    static_assert(V_HEAD_DIM % (WARPS_N * 16) == 0, "each warp takes whole ldmatrix.x4 columns of V");
    static_assert(TILE_KEYS % (THREADS / 8) == 0, "eight threads copy each KV entry, with no bounds check");
    static_assert(TILE_KEYS * ENTRY_BYTES <= SLOT_BYTES, "a tile must fit its pipeline stage");
    static_assert(!Format::IS_FP8 || MAX_STAGES * STAGE_BYTES <= (MAX_STAGES - 1) * SLOT_BYTES,
                  "the launcher allows three slots for three FP8 stages and the dequantised tile");
    static_assert(ROWS * ENTRY_BYTES <= 2 * SLOT_BYTES, "Q is staged in two slots");

    const SplitParams<T>& p;
    const Keys& keys;
    const u32& stages;
    AttentionShared<WARPS_M * WARPS_N>& shared = *reinterpret_cast<AttentionShared<WARPS_M * WARPS_N>*>(s_dynamic);
    char* const s_buffers = s_dynamic + sizeof shared;  // the stages, and then the dequantised FP8 tile
    const KvSplit& split = shared.split;
    const u32 lane = lane_index(), warp = warp_index(), warp_m = warp / WARPS_N, warp_n = warp % WARPS_N;
    const u32 first_row = blockIdx.x * ROWS + warp_m * MMA_M;

    Matrices q[KEY_STEPS];
    Floats<4> output[SLICE / 8];
    OnlineSoftmax softmax;

    // `count` numbers the tiles from the start of the split.
    DEVICE u32 first_key(u32 count) const { return split.first_key + count * TILE_KEYS; }
    DEVICE bool is_deep() const { return stages == MAX_STAGES; }
    DEVICE u32 stage_of(u32 count) const { return is_deep() ? count % MAX_STAGES : count % 2; }

    DEVICE auto locate(u32 count, u32 entry) const {
        const typename Keys::Locator locator{keys, split.sequence, split.end_key};
        const auto at = locator.slot_of(first_key(count) + entry, locator.look_up(first_key(count) + entry));
        if (Keys::HAS_GAPS) shared.masks[stage_of(count)][entry] = at.slot >= 0 ? 0.0f : minus_infinity();
        return at;
    }

    // Always commits one group, so that the same number of groups is in flight in every iteration.
    DEVICE void fetch_tile(u32 count) const {
        const u32 s_stage = shared_address(s_buffers) + stage_of(count) * STAGE_BYTES;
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
                    return {Format::entry(at), at.slot >= 0};
                });
            }
        }
        commit_copies();
    }

    // Returns the shared-memory address of the stage's tile in type T.
    DEVICE u32 dequantize_tile(u32 stage) const {
        const u32 dequantized = stages * STAGE_BYTES;
        if constexpr (Format::IS_FP8) {
#pragma unroll 1
            for (u32 entry = threadIdx.x / 8; entry < TILE_KEYS; entry += THREADS / 8) {
                char* const s_chunk = s_buffers + dequantized + swizzled<ENTRY_BYTES>(entry, threadIdx.x % 8);
                Staged<Format>::template dequantize<T>(s_buffers + stage * STAGE_BYTES + entry * STAGED_BYTES,
                    [&](int i, Words<4> chunk) { store_words(s_chunk + i * 128, chunk); });
            }
            __syncthreads();
        }
        return shared_address(s_buffers) + (Format::IS_FP8 ? dequantized : stage * STAGE_BYTES);
    }

    // The prologue: loads Q into registers, and leaves a tile in flight for each stage but the last.
    DEVICE void start() {
        const u32 s_queries = shared_address(s_buffers) + (is_deep() ? SLOT_BYTES : 0);
        fetch_rows<ROWS, ENTRY_BYTES, THREADS>(s_queries, [&](u32 entry) -> RowSource {
            const u32 row = blockIdx.x * ROWS + entry;
            return {p.q + (u64(split.sequence) * p.rows + row) * p.q_stride, row < p.rows};
        });
        commit_copies();
        if (is_deep()) fetch_tile(0);
        else commit_copies();
        wait_for_copies<1>();
        __syncthreads();
        const Ldmatrix<ENTRY_BYTES> address(s_queries, warp_m * MMA_M + lane % 16, warp_n * 2 * KEY_STEPS + lane / 16);
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) q[step] = load_matrices(address.at(step));
        __syncthreads();
        fetch_tile(stages - 2);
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
            scale_and_add_masks(tile, p.scale_log2, shared.masks[stage_of(count)]);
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
            if (is_deep()) wait_for_copies<1>();
            else wait_for_copies<0>();
            __syncthreads();
            fetch_tile(count + stages - 1);
            const u32 s_tile = dequantize_tile(stage_of(count));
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
    u32 stages;
};

#define ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, ROWS, WARPS_N)                                \
    extern "C" __global__ void __launch_bounds__(ROWS / MMA_M * WARPS_N * WARP, 1)           \
        NAME##_rows##ROWS##_##T(const Params<T, KEYS> p) {                                   \
        Attention<T, FORMAT, KEYS, ROWS / MMA_M, WARPS_N>{p.common, p.keys, p.stages}.run(); \
    }

// The smallest block, which is memory-bound, and the largest, which is compute-bound.
#define ATTENTION_ENTRIES(NAME, T, FORMAT, KEYS)  \
    ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, 16, 4) \
    ATTENTION_ENTRY(NAME, T, FORMAT, KEYS, 64, 2)
