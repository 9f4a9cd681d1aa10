// mla/prefill on Hopper.
//
//   Bytes     As in mla_prefill.cu.
//   FLOPs     640 per head, query and key of each tile that a block of 128 queries reaches.
//   Limit     The tensor cores.
//   Schedule  TMA double-buffers tiles of 128 keys and of their values, each freed as soon as it is used. Two
//             consumers take 64 queries each and never wait for one another, so one's softmax runs beside the
//             other's products. The weights go from the first product to the second in registers.

#include "prefill.cuh"
#include "wgmma.cuh"

constexpr int TILE_KEYS = 128;
constexpr int STAGES = 2;
constexpr int KEY_BOXES = KEY_WIDTH / 64;
constexpr int VALUE_BOXES = VALUE_WIDTH / 64;

template <class T> struct Params {
    TensorMap q, k, v;  // [tokens, heads, width], in boxes of 128 tokens and one head
    PrefillParams<T> prefill;
};

template <class T> struct Prefill {
    static constexpr int PRODUCER_REGISTERS = 40;

    struct Shared {
        Box<BLOCK_QUERIES> q[KEY_BOXES];
        Box<TILE_KEYS> k[STAGES][KEY_BOXES], v[STAGES][VALUE_BOXES];
        Handover queries, keys[STAGES], values[STAGES];

        DEVICE void init() {
            queries.init(1, 1);
#pragma unroll
            for (int stage = 0; stage < STAGES; ++stage) {
                keys[stage].init(1, 4 * CONSUMERS);
                values[stage].init(1, 4 * CONSUMERS);
            }
        }
    };

    const Params<T>& p;
    Shared& shared;
    const QueryBlock<T> block{p.prefill};
    const u32 tiles = divide_up(max(block.visible(BLOCK_QUERIES - 1), 0), TILE_KEYS);

    template <int BOXES>
    DEVICE static void load(Box<128> (&s_boxes)[BOXES], const TensorMap& map, u32 token, Handover& handover, u32 use) {
        handover.start_filling(use, sizeof s_boxes);
#pragma unroll
        for (int box = 0; box < BOXES; ++box) load_box(&s_boxes[box], map, 64 * box, blockIdx.y, token, handover.full);
    }

    DEVICE void produce() const {
        if (!block.tile.exists() || !is_loading_warp() || lane_index() != 0) return;
        load(shared.q, p.q, block.tile.start + block.tile.first, shared.queries, 0);
#pragma unroll 1
        for (u32 tile = 0; tile < tiles; ++tile) {
            const u32 stage = tile % STAGES, token = block.first_key + tile * TILE_KEYS;
            load(shared.k[stage], p.k, token, shared.keys[stage], tile / STAGES);
            load(shared.v[stage], p.v, token, shared.values[stage], tile / STAGES);
        }
    }

    DEVICE void wait_for_values(u32 tile) const {
        const u32 stage = tile % STAGES, ahead = block.keys - tile * TILE_KEYS;
        shared.values[stage].full.wait(tile / STAGES);
        if (ahead >= TILE_KEYS) return;
        clear_rows<VALUE_BOXES, CONSUMERS * WARPGROUP>(shared.v[stage], ahead);
        fence_async_proxy();
        sync_consumers();
    }

    DEVICE void consume(u32 consumer) const {
        if (!block.tile.exists()) return;
        const u32 first_row = consumer * 64;
        Floats<4> output[VALUE_WIDTH / 8] = {};
        TwoRows softmax;
        shared.queries.full.wait(0);
#pragma unroll 1
        for (u32 tile = 0; tile < tiles; ++tile) {
            const u32 stage = tile % STAGES;
            Floats<4> logits[TILE_KEYS / 8];
            shared.keys[stage].full.wait(tile / STAGES);
            run_products([&] {
#pragma unroll
                for (int box = 0; box < KEY_BOXES; ++box) {
                    multiply_boxes<T>(logits, shared.q[box], first_row, shared.k[stage][box], box > 0);
                }
            }, logits);
            shared.keys[stage].empty.arrive_as_warp();

            block.mask(logits, first_row + warp_row(), tile * TILE_KEYS);
            apply_decay(output, softmax.weigh(logits));
            Matrices weights[TILE_KEYS / 16];
#pragma unroll
            for (int step = 0; step < TILE_KEYS / 16; ++step) {
                weights[step] = as_left_operand<T>(logits[2 * step], logits[2 * step + 1]);
            }

            wait_for_values(tile);
            run_products([&] {
#pragma unroll
                for (int step = 0; step < TILE_KEYS / 16; ++step) {
                    Wgmma<T>::add_weighted(output, weights[step], down_rows(shared.v[stage][0], step));
                }
            }, output, weights);
            shared.values[stage].empty.arrive_as_warp();
        }
        block.write(first_row + warp_row(), output, softmax);
    }
};

#define ENTRY(T)                                                         \
    extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1) \
        mla_prefill_sm90a_##T(const __grid_constant__ Params<T> p) { run_specialized<Prefill<T>>(p); }
FOR_HALF_TYPES(ENTRY)
