// mla/decode on Hopper.
//
//   Bytes     As in mla_decode.cu.
//   FLOPs     2 * (576 + 512) per key for each of a block's 64 rows, used or not.
//   Limit     Memory up to 64 rows, and the tensor cores from 128 on.
//   Schedule  split_attention.cuh divides the keys among the blocks. A 64x512 accumulator fills half of an SM's
//             registers, so each of two consumers owns 256 of its channels. They take alternate tiles of 64 keys. One
//             computes a tile's probabilities P and stores them over the tile's RoPE channels, and then both compute P
//             V for their own channels. So one consumer's softmax overlaps the other's GEMMs. The producer refills each
//             half of a tile as soon as it is free: by TMA, or through its registers for an FP8 KV cache.

#include "kv_indexing.cuh"
#include "narrow_floats.cuh"
#include "split_attention.cuh"
#include "wgmma.cuh"

constexpr int ROWS = 64;
constexpr int TILE_KEYS = 64;
constexpr int QK_HEAD_DIM = 576;
constexpr int BOXES = QK_HEAD_DIM / 64;
// A tile's first half holds consumer 0's channels. The second holds consumer 1's, and then the RoPE channels.
constexpr int HALF_BOXES = 4;
constexpr int PROBS_BOX = BOXES - 1;
static_assert(ROWS == 64, "wgmma has M = 64");
static_assert(TILE_KEYS == 64 && TILE_KEYS == ROWS, "a tile's 16-bit probabilities must fill exactly one box of K");
static_assert(QK_HEAD_DIM % 64 == 0, "a KV entry is whole boxes of 128 bytes");
static_assert(CONSUMERS == 2 && HALF_BOXES * 64 == 256, "each of two consumers accumulates two n128 halves of O");
static_assert(CONSUMERS * HALF_BOXES * 64 == V_HEAD_DIM, "the consumers' channels must cover V");
static_assert(PROBS_BOX >= CONSUMERS * HALF_BOXES, "the probabilities may overwrite RoPE channels, but not V");

template <class T> struct Params {
    TensorMap q;      // [batch, rows, 576]
    TensorMap cache;  // [1, slots, 576], in boxes of at most a page
    SplitParams<T> common;
    PagedKeys keys;
};

template <class T, bool IS_FP8> struct Decode {
    static constexpr int PRODUCER_REGISTERS = IS_FP8 ? 88 : 40;

    struct Shared {
        Box<ROWS> q[BOXES];
        Box<TILE_KEYS> tiles[CONSUMERS][BOXES];
        float maxima[CONSUMERS][ROWS], sums[CONSUMERS][ROWS];
        PipelineStage queries, halves[CONSUMERS][2];
        Barrier probs_ready[CONSUMERS];

        DEVICE void init() {
            queries.init(1, CONSUMERS * WARPGROUP);
#pragma unroll
            for (int buffer = 0; buffer < CONSUMERS; ++buffer) {
                halves[buffer][0].init(IS_FP8 ? WARPGROUP : 1, 4);
                halves[buffer][1].init(IS_FP8 ? WARPGROUP : 1, 4 * CONSUMERS);
                probs_ready[buffer].init(WARPGROUP);
            }
        }
    };
    static_assert(sizeof(Shared) <= sizeof(Shared::q) + sizeof(Shared::tiles) + 2048,
                  "the launcher adds 2 KiB to the tiles");

    const Params<T>& p;
    Shared& shared;
    Scheduler<TILE_KEYS, PagedKeys> scheduler = Scheduler<TILE_KEYS, PagedKeys>::for_this_part(p.keys, p.common.batch);
    KvSplit split;
    u32 uses = 0;  // bit b is the parity of the uses of buffer b so far

    DEVICE static constexpr int end_box(int half) { return half ? BOXES : HALF_BOXES; }

    // Each lane loads one page of the tile. TMA zero-fills a box at a negative slot.
    DEVICE void load_half(u32 buffer, int half, u32 first_key) const {
        PipelineStage& pipe = shared.halves[buffer][half];
        const u32 page_keys = min(TILE_KEYS, 1 << p.keys.log2_page_size);
        pipe.acquire(uses >> buffer);
        const u32 bytes = (end_box(half) - half * HALF_BOXES) * sizeof(Box<TILE_KEYS>);
        if (lane_index() == 0) pipe.full.arrive_expect_tx(bytes);
#pragma unroll 1
        for (u32 row = lane_index() * page_keys; row < TILE_KEYS; row += WARP * page_keys) {
            const i64 slot = p.keys.locate(split.sequence, first_key + row, split.end_key).slot;
#pragma unroll
            for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
                tma_load(shared.tiles[buffer][box].chunks[row], p.cache, 64 * box, slot < 0 ? -TILE_KEYS : slot, 0,
                         pipe.full);
            }
        }
    }

    // Four threads convert each KV entry, 16 values of each box apiece. Their loads overlap the wait for the buffer.
    DEVICE void convert_half(u32 buffer, int half, u32 first_key) const {
        const u32 first_row = threadIdx.x % WARPGROUP / 4, quarter = threadIdx.x % 4;
        Words<4> codes[2][BOXES] = {};
#pragma unroll
        for (int pass = 0; pass < 2; ++pass) {
            const i64 slot = p.keys.locate(split.sequence, first_key + first_row + 32 * pass, split.end_key).slot;
            if (slot < 0) continue;
#pragma unroll
            for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
                codes[pass][box] = load_words<4>(p.keys.cache + slot * QK_HEAD_DIM + 64 * box + 16 * quarter);
            }
        }
        shared.halves[buffer][half].acquire(uses >> buffer);
#pragma unroll
        for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32* words = codes[i / 2][box].words + i % 2 * 2;
                shared.tiles[buffer][box].chunk(first_row + i / 2 * 32, 2 * quarter + i % 2) =
                    widen_e4m3x8<T>(words[0], words[1]);
            }
        }
        fence_async_proxy();
        shared.halves[buffer][half].full.arrive();
    }

    DEVICE void produce() {
        if (!IS_FP8 && !is_tma_warp()) return;
        for (u32 count = 0; scheduler.next(split); ++count) {
            if (is_tma_warp() && lane_index() == 0) {
                shared.queries.acquire_expect_tx(count, sizeof shared.q);
#pragma unroll
                for (int box = 0; box < BOXES; ++box) {
                    tma_load(&shared.q[box], p.q, 64 * box, blockIdx.x * ROWS, split.sequence, shared.queries.full);
                }
            }
            for (u32 key = split.first_key, buffer = 0; key < split.end_key; key += TILE_KEYS, buffer ^= 1) {
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    if constexpr (IS_FP8) convert_half(buffer, half, key);
                    else load_half(buffer, half, key);
                }
                uses ^= 1 << buffer;
            }
        }
    }

    DEVICE u32 own_row() const { return warp_row() + lane_index() / 4; }

    // Waits for the probabilities of the buffer's tile, and returns the row maxima up to that tile.
    DEVICE Floats<2> wait_for_probs(u32 buffer) const {
        shared.probs_ready[buffer].wait(uses >> buffer);
        return {{shared.maxima[buffer][own_row()], shared.maxima[buffer][own_row() + 8]}};
    }

    DEVICE void softmax_tile(u32 buffer, u32 first_key, OnlineSoftmax& softmax) const {
        Box<TILE_KEYS>* const s_tile = shared.tiles[buffer];
        Floats<4> tile[TILE_KEYS / 8];
        run_wgmma([&] {
#pragma unroll
            for (int box = 0; box < BOXES; ++box) {
                if (box == 0 || box == HALF_BOXES) shared.halves[buffer][box / HALF_BOXES].full.wait(uses >> buffer);
                wgmma_boxes<T>(tile, shared.q[box], 0, s_tile[box], box > 0);
            }
        }, tile);
        const u32 row = blockIdx.x * ROWS + own_row(), ahead = split.length - first_key;
        scale_and_mask(tile, p.common.scale_log2, {p.keys.visible(ahead, row), p.keys.visible(ahead, row + 8)});
        if (buffer == 1) softmax.update_max(wait_for_probs(0));
        softmax.exponentiate(tile);

        sync_warpgroup(buffer);  // every warp has read the keys
#pragma unroll
        for (int block = 0; block < TILE_KEYS / 8; block += 2) {
            store_matrices(&s_tile[PROBS_BOX].chunk(warp_row() + lane_index() % 16, block + lane_index() / 16),
                           as_operand_a<T>(tile[block], tile[block + 1]));
        }
        shared.maxima[buffer][own_row()] = softmax.rows[0].max;
        shared.maxima[buffer][own_row() + 8] = softmax.rows[1].max;
        if (!IS_FP8) clear_rows<PROBS_BOX, WARPGROUP>(s_tile, ahead);
        fence_async_proxy();
        shared.probs_ready[buffer].arrive();
    }

    DEVICE void accumulate_pv(u32 buffer, u32 consumer, Floats<4> (&output)[32]) const {
        const Box<TILE_KEYS>* const s_tile = shared.tiles[buffer];
        run_wgmma([&] {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                Wgmma<T>::multiply_mn_major(reinterpret_cast<Floats<4>(&)[16]>(output[i % 2 * 16]),
                                            k_major(s_tile[PROBS_BOX], i / 2),
                                            mn_major(s_tile[consumer * HALF_BOXES + i % 2 * 2], i / 2));
            }
        }, output);
        if (consumer == 0) shared.halves[buffer][0].empty.arrive_as_warp();
        shared.halves[buffer][1].empty.arrive_as_warp();
    }

    // Each consumer has summed the probabilities of its own tiles only.
    DEVICE void exchange_sums(u32 consumer, OnlineSoftmax& softmax) const {
        softmax.reduce_sums();
#pragma unroll
        for (int half = 0; half < 2; ++half) shared.sums[consumer][own_row() + 8 * half] = softmax.rows[half].sum;
        sync_consumers();
#pragma unroll
        for (int half = 0; half < 2; ++half) softmax.rows[half].sum += shared.sums[1 - consumer][own_row() + 8 * half];
    }

    DEVICE void consume(u32 consumer) {
        for (u32 count = 0; scheduler.next(split); ++count) {
            Floats<4> output[32] = {};
            OnlineSoftmax softmax, output_scale;  // the second consumer's softmax runs a tile ahead of its output
            shared.queries.full.wait(count);
            for (u32 key = split.first_key; key < split.end_key; key += CONSUMERS * TILE_KEYS) {
                const u32 tiles = key + TILE_KEYS < split.end_key ? 2 : 1;
                if (consumer < tiles) softmax_tile(consumer, key + consumer * TILE_KEYS, softmax);
#pragma unroll 1
                for (u32 buffer = 0; buffer < tiles; ++buffer) {
                    rescale_output(output, output_scale.update_max(wait_for_probs(buffer)));
                    accumulate_pv(buffer, consumer, output);
                    uses ^= 1 << buffer;
                }
                softmax.update_max({{output_scale.rows[0].max, output_scale.rows[1].max}});
            }
            exchange_sums(consumer, softmax);
            shared.queries.empty.arrive();  // this also keeps the next split from overwriting `sums`
            write_split(p.common, split, blockIdx.x * ROWS + warp_row(), consumer * V_HEAD_DIM / CONSUMERS, output,
                        softmax);
        }
    }
};

#define ENTRY(NAME, T, IS_FP8)                                                   \
    extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1)         \
        NAME##_##T(const __grid_constant__ Params<T> p) { run_warp_specialized<Decode<T, IS_FP8>>(p); }
#define ENTRIES(T) ENTRY(mla_decode_sm90a, T, false) ENTRY(mla_decode_sm90a_e4m3, T, true)
FOR_HALF_TYPES(ENTRIES)
