// Absorbed MLA on Hopper: one block's work on 64 rows and one part of the keys.
//
// A 64x512 accumulator fills half of an SM's registers, so each of two consumers owns 256 of its channels. They take
// alternate tiles of 64 keys. One computes a tile's probabilities P and stores them in the tile's ninth box, and then
// both compute P V for their own channels. So one consumer's softmax overlaps the other's GEMMs. A loader from
// kv_loaders_sm90a.cuh refills each half of a tile as soon as it is free.
#pragma once

#include "kv_loaders_sm90a.cuh"
#include "wgmma.cuh"

constexpr int ROWS = 64;
// Where the RoPE channels are, if a KV entry has them apart from its value.
constexpr int PROBS_BOX = TILE_BOXES - 1;
static_assert(TILE_KEYS == 64, "a tile's 16-bit probabilities must fill exactly one box of K");
static_assert(CONSUMERS * HALF_BOXES * 64 == V_HEAD_DIM, "the consumers' channels must cover V");
static_assert(PROBS_BOX >= CONSUMERS * HALF_BOXES, "the probabilities may overwrite RoPE channels, but not V");

template <class T, class Keys> struct Params {
    TensorMap q;      // [batch, rows, key width]
    TensorMap cache;  // [1, slots, 576], in boxes of at most a page; only for PageLoader
    SplitParams<T> common;
    Keys keys;
};

template <class T, class Keys, class Loader> struct Attention {
    static constexpr int PRODUCER_REGISTERS = Loader::REGISTERS;
    static constexpr int BOXES = Loader::BOXES;

    struct Shared {
        Box<ROWS> q[TILE_BOXES];
        KvBuffers kv;
        float maxima[CONSUMERS][ROWS], sums[CONSUMERS][ROWS];
        PipelineStage queries;
        Barrier probs_ready[CONSUMERS];

        DEVICE void init() {
            queries.init(1, CONSUMERS * WARPGROUP);
#pragma unroll
            for (int buffer = 0; buffer < CONSUMERS; ++buffer) {
                kv.halves[buffer][0].init(Loader::THREADS, 4);
                kv.halves[buffer][1].init(Loader::THREADS, 4 * CONSUMERS);
                probs_ready[buffer].init(WARPGROUP);
            }
        }
    };
    static_assert(sizeof(Shared) <= sizeof(Shared::q) + sizeof(KvBuffers::tiles) + 3072,
                  "the launcher adds 3 KiB to the tiles");

    const Params<T, Keys>& p;
    Shared& shared;
    Scheduler<TILE_KEYS, Keys> scheduler = Scheduler<TILE_KEYS, Keys>::for_this_part(p.keys, p.common.batch);
    KvSplit split;
    u32 uses = 0;  // bit b is the parity of the uses of buffer b so far

    DEVICE void produce() {
        if (Loader::THREADS == 1 && !is_tma_warp()) return;
        for (u32 count = 0; scheduler.next(split); ++count) {
            if (is_tma_warp() && lane_index() == 0) {
                shared.queries.acquire_expect_tx(count, BOXES * sizeof shared.q[0]);
#pragma unroll
                for (int box = 0; box < BOXES; ++box) {
                    tma_load(&shared.q[box], p.q, 64 * box, blockIdx.x * ROWS, split.sequence, shared.queries.full);
                }
            }
            Loader{{p.keys, p.cache, shared.kv, split, uses}}.load_split();
        }
    }

    DEVICE u32 own_row() const { return warp_row() + lane_index() / 4; }

    // Waits for the probabilities of the buffer's tile, and returns the row maxima up to that tile.
    DEVICE Floats<2> wait_for_probs(u32 buffer) const {
        shared.probs_ready[buffer].wait(uses >> buffer);
        return {{shared.maxima[buffer][own_row()], shared.maxima[buffer][own_row() + 8]}};
    }

    // Starts on the first half of the tile while the second is still landing.
    DEVICE void compute_logits(u32 buffer, Floats<4> (&tile)[TILE_KEYS / 8]) const {
        const auto half_of = [&](int half) {
            shared.kv.halves[buffer][half].full.wait(uses >> buffer);
            if (Loader::NEEDS_PROXY_FENCE) fence_async_proxy();
            return [&, half] {
#pragma unroll
                for (int box = half * HALF_BOXES; box < Loader::end_box(half); ++box) {
                    wgmma_boxes<T>(tile, shared.q[box], 0, shared.kv.tiles[buffer][box], box > 0);
                }
            };
        };
        start_wgmma(half_of(0), tile);
        run_wgmma(half_of(1), tile);
    }

    DEVICE void mask(u32 buffer, u32 ahead, Floats<4> (&tile)[TILE_KEYS / 8]) const {
        const float scale = p.common.scale_log2;
        if constexpr (Keys::HAS_GAPS) {
            scale_and_add_masks(tile, scale, shared.kv.masks[buffer]);
        } else if (p.keys.visible(ahead, 0) >= TILE_KEYS) {
            scale_rows(tile, {{scale, scale}});
        } else {
            const u32 row = blockIdx.x * ROWS + own_row();
            scale_and_mask(tile, scale, {p.keys.visible(ahead, row), p.keys.visible(ahead, row + 8)});
        }
    }

    DEVICE void softmax_tile(u32 buffer, u32 first_key, OnlineSoftmax& softmax) const {
        Box<TILE_KEYS>* const s_tile = shared.kv.tiles[buffer];
        const u32 ahead = split.length - first_key;
        Floats<4> tile[TILE_KEYS / 8];
        compute_logits(buffer, tile);
        mask(buffer, ahead, tile);
        if (buffer == 1) softmax.update_max(wait_for_probs(0));
        softmax.exponentiate(tile);

        if (BOXES > PROBS_BOX) sync_warpgroup(buffer);  // every warp has read the RoPE channels
#pragma unroll
        for (int block = 0; block < TILE_KEYS / 8; block += 2) {
            store_matrices(&s_tile[PROBS_BOX].chunk(warp_row() + lane_index() % 16, block + lane_index() / 16),
                           as_operand_a<T>(tile[block], tile[block + 1]));
        }
        shared.maxima[buffer][own_row()] = softmax.rows[0].max;
        shared.maxima[buffer][own_row() + 8] = softmax.rows[1].max;
        if (Loader::LOADS_WHOLE_PAGES) clear_rows<PROBS_BOX, WARPGROUP>(s_tile, ahead);
        fence_async_proxy();
        shared.probs_ready[buffer].arrive();
    }

    DEVICE void accumulate_pv(u32 buffer, u32 consumer, Floats<4> (&output)[32]) const {
        const Box<TILE_KEYS>* const s_tile = shared.kv.tiles[buffer];
        run_wgmma([&] {
#pragma unroll
            for (int step = 0; step < TILE_KEYS / 16; ++step) {
                Wgmma<T>::multiply_mn_major(output, k_major(s_tile[PROBS_BOX], step),
                                            mn_major(s_tile[consumer * HALF_BOXES], step));
            }
        }, output);
        if (consumer == 0) shared.kv.halves[buffer][0].empty.arrive_as_warp();
        shared.kv.halves[buffer][1].empty.arrive_as_warp();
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
            split.first_key = uniform(split.first_key), split.end_key = uniform(split.end_key);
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

// The variadic part is the loader's type.
#define ATTENTION_ENTRY(NAME, T, KEYS, ...)                              \
    extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1) \
        NAME##_##T(const __grid_constant__ Params<T, KEYS> p) {          \
        run_warp_specialized<Attention<T, KEYS, __VA_ARGS__>>(p);        \
    }
