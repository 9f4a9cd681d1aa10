// mla/prefill on Hopper.
//
//   Bytes     As in mla_prefill.cu.
//   FLOPs     640 per head, query and key of each tile that a block of 128 queries reaches.
//   Limit     The tensor cores.
//   Schedule  TMA double-buffers tiles of 128 keys and of their values, and each is released as soon as it has been
//             used. Two consumers take 64 queries each and never wait for one another, so one's softmax overlaps the
//             other's GEMMs. The probabilities pass from Q K^T to P V in registers.

#include "prefill.cuh"
#include "wgmma.cuh"

constexpr int TILE_KEYS = 128;
constexpr int STAGES = 2;
constexpr int KEY_BOXES = QK_HEAD_DIM / 64;
constexpr int VALUE_BOXES = V_HEAD_DIM / 64;
static_assert(BLOCK_QUERIES == CONSUMERS * 64, "each consumer takes the 64 rows of a wgmma");
static_assert(TILE_KEYS == BLOCK_QUERIES, "the launcher encodes the maps of Q, K and V with one box shape");
static_assert(QK_HEAD_DIM % 64 == 0, "a key is whole boxes of 128 bytes");
static_assert(V_HEAD_DIM == 128, "P V is an m64n128k16");
static_assert(STAGES == 2, "the launcher allocates two stages");

template <class T> struct Params {
    TensorMap q, k, v;  // [tokens, heads, width], in boxes of 128 tokens and one head
    PrefillParams<T> prefill;
};

template <class T> struct Prefill {
    static constexpr int PRODUCER_REGISTERS = 40;

    struct Shared {
        Box<BLOCK_QUERIES> q[KEY_BOXES];
        Box<TILE_KEYS> k[STAGES][KEY_BOXES], v[STAGES][VALUE_BOXES];
        PipelineStage queries, keys[STAGES], values[STAGES];

        DEVICE void init() {
            queries.init(1, 1);
#pragma unroll
            for (int stage = 0; stage < STAGES; ++stage) {
                keys[stage].init(1, 4 * CONSUMERS);
                values[stage].init(1, 4 * CONSUMERS);
            }
        }
    };
    static_assert(sizeof(Shared) <= sizeof(Shared::q) + sizeof(Shared::k) + sizeof(Shared::v) + 1024,
                  "the launcher adds 1 KiB for barriers");

    const Params<T>& p;
    Shared& shared;
    const QueryBlock<T> block{p.prefill};
    const u32 tiles = ceil_div(max(block.visible(BLOCK_QUERIES - 1), 0), TILE_KEYS);

    template <int BOXES>
    DEVICE static void load(Box<128> (&s_boxes)[BOXES], const TensorMap& map, u32 token, PipelineStage& pipe, u32 use) {
        pipe.acquire_expect_tx(use, sizeof s_boxes);
#pragma unroll
        for (int box = 0; box < BOXES; ++box) tma_load(&s_boxes[box], map, 64 * box, blockIdx.y, token, pipe.full);
    }

    DEVICE void produce() const {
        if (!block.tile.exists() || !is_tma_warp() || lane_index() != 0) return;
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
        Floats<4> output[V_HEAD_DIM / 8] = {};
        OnlineSoftmax softmax;
        shared.queries.full.wait(0);
#pragma unroll 1
        for (u32 tile = 0; tile < tiles; ++tile) {
            const u32 stage = tile % STAGES;
            Floats<4> logits[TILE_KEYS / 8];
            shared.keys[stage].full.wait(tile / STAGES);
            run_wgmma([&] {
#pragma unroll
                for (int box = 0; box < KEY_BOXES; ++box) {
                    wgmma_boxes<T>(logits, shared.q[box], first_row, shared.k[stage][box], box > 0);
                }
            }, logits);
            shared.keys[stage].empty.arrive_as_warp();

            block.mask(logits, first_row + warp_row(), tile * TILE_KEYS);
            rescale_output(output, softmax.exponentiate(logits));
            Matrices probs[TILE_KEYS / 16];
#pragma unroll
            for (int step = 0; step < TILE_KEYS / 16; ++step) {
                probs[step] = as_operand_a<T>(logits[2 * step], logits[2 * step + 1]);
            }

            wait_for_values(tile);
            run_wgmma([&] {
#pragma unroll
                for (int step = 0; step < TILE_KEYS / 16; ++step) {
                    Wgmma<T>::multiply_mn_major(output, probs[step], mn_major(shared.v[stage][0], step));
                }
            }, output, probs);
            shared.values[stage].empty.arrive_as_warp();
        }
        block.write(first_row + warp_row(), output, softmax);
    }
};

#define ENTRY(T)                                                         \
    extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1) \
        mla_prefill_sm90a_##T(const __grid_constant__ Params<T> p) { run_warp_specialized<Prefill<T>>(p); }
FOR_HALF_TYPES(ENTRY)
