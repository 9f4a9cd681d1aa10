// mla/decode on Hopper.
//
//   Bytes     As in mla_decode.cu.
//   FLOPs     2 * (576 + 512) per key for each of a block's 64 rows, used or not.
//   Limit     Memory up to 64 rows, and the tensor cores from 128 on.
//   Schedule  split_attention.cuh deals out the keys. A 64x512 output is half of a multiprocessor's registers, so
//             each of two consumers owns 256 channels of it. They take turns at the tiles of 64 keys: one makes a
//             tile's weights and leaves them where its rotary channels were, and then both multiply them into their
//             own channels. One's softmax thus runs beside the other's products. The producer refills each half of
//             a tile as soon as it is free: by TMA, or for an FP8 cache through its own registers.

#include "cache_keys.cuh"
#include "narrow_floats.cuh"
#include "split_attention.cuh"
#include "wgmma.cuh"

constexpr int ROWS = 64;
constexpr int TILE_KEYS = 64;
constexpr int KEY_WIDTH = 576;
constexpr int BOXES = KEY_WIDTH / 64;
// A tile's first half has the first consumer's channels. The second has the other's, and then the rotary ones.
constexpr int HALF_BOXES = 4;
constexpr int WEIGHTS_BOX = BOXES - 1;

template <class T> struct Params {
    TensorMap q;      // [batch, rows, 576]
    TensorMap cache;  // [1, slots, 576], in boxes of at most a page
    SplitParams<T> split;
    PagedKeys keys;
};

template <class T, bool IS_FP8> struct Decode {
    static constexpr int PRODUCER_REGISTERS = IS_FP8 ? 88 : 40;

    struct Shared {
        Box<ROWS> q[BOXES];
        Box<TILE_KEYS> tiles[CONSUMERS][BOXES];
        float maxima[CONSUMERS][ROWS], sums[CONSUMERS][ROWS];
        Handover queries, halves[CONSUMERS][2];
        Barrier weighed[CONSUMERS];

        DEVICE void init() {
            queries.init(1, CONSUMERS * WARPGROUP);
#pragma unroll
            for (int buffer = 0; buffer < CONSUMERS; ++buffer) {
                halves[buffer][0].init(IS_FP8 ? WARPGROUP : 1, 4);
                halves[buffer][1].init(IS_FP8 ? WARPGROUP : 1, 4 * CONSUMERS);
                weighed[buffer].init(WARPGROUP);
            }
        }
    };

    const Params<T>& p;
    Shared& shared;
    Schedule<TILE_KEYS, PagedKeys> schedule = Schedule<TILE_KEYS, PagedKeys>::of_own_part(p.keys, p.split.batch);
    Piece piece;
    u32 uses = 0;  // bit b is the parity of the uses of buffer b so far

    DEVICE static constexpr int end_box(int half) { return half ? BOXES : HALF_BOXES; }

    // Lanes share out the pages of a tile. A box that starts before the cache arrives as zeros.
    DEVICE void load_half(u32 buffer, int half, u32 first_key) const {
        Handover& handover = shared.halves[buffer][half];
        const u32 page_keys = min(TILE_KEYS, 1 << p.keys.log2_page_size);
        handover.wait_until_free(uses >> buffer);
        const u32 bytes = (end_box(half) - half * HALF_BOXES) * sizeof(Box<TILE_KEYS>);
        if (lane_index() == 0) handover.full.arrive_expecting(bytes);
#pragma unroll 1
        for (u32 row = lane_index() * page_keys; row < TILE_KEYS; row += WARP * page_keys) {
            const i64 slot = p.keys.locate(piece.sequence, first_key + row, piece.end_key).slot;
#pragma unroll
            for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
                load_box(shared.tiles[buffer][box].chunks[row], p.cache, 64 * box, slot < 0 ? -TILE_KEYS : slot, 0,
                         handover.full);
            }
        }
    }

    // Four threads take an entry, 16 codes of each box apiece. The loads are in flight while the buffer is awaited.
    DEVICE void expand_half(u32 buffer, int half, u32 first_key) const {
        const u32 first_row = threadIdx.x % WARPGROUP / 4, quarter = threadIdx.x % 4;
        Words<4> codes[2][BOXES] = {};
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            const i64 slot = p.keys.locate(piece.sequence, first_key + first_row + 32 * pass, piece.end_key).slot;
            if (slot < 0) continue;
#pragma unroll
            for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
                codes[pass][box] = load_words<4>(p.keys.cache + slot * KEY_WIDTH + 64 * box + 16 * quarter);
            }
        }
        shared.halves[buffer][half].wait_until_free(uses >> buffer);
#pragma unroll
        for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32* words = codes[i / 2][box].words + i % 2 * 2;
                shared.tiles[buffer][box].chunk(first_row + i / 2 * 32, 2 * quarter + i % 2) =
                    widen_e4m3_run<T>(words[0], words[1]);
            }
        }
        fence_async_proxy();
        shared.halves[buffer][half].full.arrive();
    }

    DEVICE void produce() {
        if (!IS_FP8 && !is_loading_warp()) return;
        for (u32 count = 0; schedule.next(piece); ++count) {
            if (is_loading_warp() && lane_index() == 0) {
                shared.queries.start_filling(count, sizeof shared.q);
#pragma unroll
                for (int box = 0; box < BOXES; ++box) {
                    load_box(&shared.q[box], p.q, 64 * box, blockIdx.x * ROWS, piece.sequence, shared.queries.full);
                }
            }
            for (u32 key = piece.first_key, buffer = 0; key < piece.end_key; key += TILE_KEYS, buffer ^= 1) {
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    if constexpr (IS_FP8) expand_half(buffer, half, key);
                    else load_half(buffer, half, key);
                }
                uses ^= 1 << buffer;
            }
        }
    }

    DEVICE u32 own_row() const { return warp_row() + lane_index() / 4; }

    // The running maxima after the buffer's tile, once its weights are there.
    DEVICE Floats<2> wait_for_weights(u32 buffer) const {
        shared.weighed[buffer].wait(uses >> buffer);
        return {{shared.maxima[buffer][own_row()], shared.maxima[buffer][own_row() + 8]}};
    }

    DEVICE void weigh_tile(u32 buffer, u32 first_key, TwoRows& softmax) const {
        Box<TILE_KEYS>* const s_tile = shared.tiles[buffer];
        Floats<4> tile[TILE_KEYS / 8];
        run_products([&] {
#pragma unroll
            for (int box = 0; box < BOXES; ++box) {
                if (box == 0 || box == HALF_BOXES) shared.halves[buffer][box / HALF_BOXES].full.wait(uses >> buffer);
                multiply_boxes<T>(tile, shared.q[box], 0, s_tile[box], box > 0);
            }
        }, tile);
        const u32 row = blockIdx.x * ROWS + own_row(), ahead = piece.length - first_key;
        scale_and_mask(tile, p.split.scale_log2, {p.keys.visible(ahead, row), p.keys.visible(ahead, row + 8)});
        if (buffer == 1) softmax.raise(wait_for_weights(0));
        softmax.weigh(tile);

        sync_warpgroup(buffer);  // every warp has read the keys
#pragma unroll
        for (int block = 0; block < TILE_KEYS / 8; block += 2) {
            store_matrices(&s_tile[WEIGHTS_BOX].chunk(warp_row() + lane_index() % 16, block + lane_index() / 16),
                           as_left_operand<T>(tile[block], tile[block + 1]));
        }
        shared.maxima[buffer][own_row()] = softmax.rows[0].max;
        shared.maxima[buffer][own_row() + 8] = softmax.rows[1].max;
        if (!IS_FP8) clear_rows<WEIGHTS_BOX, WARPGROUP>(s_tile, ahead);
        fence_async_proxy();
        shared.weighed[buffer].arrive();
    }

    DEVICE void add_values(u32 buffer, u32 consumer, Floats<4> (&output)[32]) const {
        const Box<TILE_KEYS>* const s_tile = shared.tiles[buffer];
        run_products([&] {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                Wgmma<T>::add_weighted(reinterpret_cast<Floats<4>(&)[16]>(output[i % 2 * 16]),
                                       along_rows(s_tile[WEIGHTS_BOX], i / 2),
                                       down_rows(s_tile[consumer * HALF_BOXES + i % 2 * 2], i / 2));
            }
        }, output);
        if (consumer == 0) shared.halves[buffer][0].empty.arrive_as_warp();
        shared.halves[buffer][1].empty.arrive_as_warp();
    }

    // Each consumer has summed the weights of its own tiles.
    DEVICE void add_up_sums(u32 consumer, TwoRows& softmax) const {
        softmax.complete();
#pragma unroll
        for (int half = 0; half < 2; ++half) shared.sums[consumer][own_row() + 8 * half] = softmax.rows[half].sum;
        sync_consumers();
#pragma unroll
        for (int half = 0; half < 2; ++half) softmax.rows[half].sum += shared.sums[1 - consumer][own_row() + 8 * half];
    }

    DEVICE void consume(u32 consumer) {
        for (u32 count = 0; schedule.next(piece); ++count) {
            Floats<4> output[32] = {};
            TwoRows softmax, output_scale;  // the second consumer's softmax runs a tile ahead of its output
            shared.queries.full.wait(count);
            for (u32 key = piece.first_key; key < piece.end_key; key += CONSUMERS * TILE_KEYS) {
                const u32 tiles = key + TILE_KEYS < piece.end_key ? 2 : 1;
                if (consumer < tiles) weigh_tile(consumer, key + consumer * TILE_KEYS, softmax);
#pragma unroll 1
                for (u32 buffer = 0; buffer < tiles; ++buffer) {
                    apply_decay(output, output_scale.raise(wait_for_weights(buffer)));
                    add_values(buffer, consumer, output);
                    uses ^= 1 << buffer;
                }
                softmax.raise({{output_scale.rows[0].max, output_scale.rows[1].max}});
            }
            add_up_sums(consumer, softmax);
            shared.queries.empty.arrive();  // which also holds back the next piece's sums
            write_piece(p.split, piece, blockIdx.x * ROWS + warp_row(), consumer * VALUE_WIDTH / CONSUMERS, output,
                        softmax);
        }
    }
};

#define ENTRY(NAME, T, IS_FP8)                                                   \
    extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1)         \
        NAME##_##T(const __grid_constant__ Params<T> p) { run_specialized<Decode<T, IS_FP8>>(p); }
#define ENTRIES(T) ENTRY(mla_decode_sm90a, T, false) ENTRY(mla_decode_sm90a_e4m3, T, true)
FOR_HALF_TYPES(ENTRIES)
