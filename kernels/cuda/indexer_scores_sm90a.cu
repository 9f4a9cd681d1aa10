// indexer/scores on Hopper.
//
//   Bytes     132 per key for each block of 4 queries, and 4 per query and key.
//   FLOPs     259 per key for each of 64 heads, used or not.
//   Limit     Memory in decode. With 4 queries, the ReLU and the sum over heads: 2 instructions per head and key.
//   Schedule  A block keeps up to 4 queries of one sequence in shared memory, and takes every n-th page. TMA streams
//             the pages through an eight-stage ring, and the two consumers take them in turn. A page is one FP8 wgmma
//             of four steps for each query.

#include "indexer.cuh"
#include "wgmma.cuh"

constexpr int QUERIES = 4;
constexpr int HEADS = 64;
constexpr int STAGES = 8;
static_assert(STAGES % CONSUMERS == 0, "a stage always has the same consumer");

struct Params {
    TensorMap q;      // [batch * queries, heads, 128], in boxes of 64 heads
    TensorMap codes;  // [pages, 64, 128]
    ScoreParams scores;
};

struct Scores {
    static constexpr int PRODUCER_REGISTERS = 40;

    struct Shared {
        Box<HEADS> q[QUERIES];
        Box<PAGE_KEYS> codes[STAGES];
        float scales[STAGES][PAGE_KEYS];
        Barrier queries;
        Handover stages[STAGES];

        DEVICE void init() {
            queries.init(1);
#pragma unroll
            for (auto& stage : stages) stage.init(1, 4);
        }
    };

    const Params& params;
    Shared& shared;
    const ScoreParams& p = params.scores;
    const u32 sequence = blockIdx.x / p.query_blocks, first = blockIdx.x % p.query_blocks * QUERIES;
    const u32 first_query = sequence * p.queries + first, queries = min(p.queries - first, QUERIES);
    // Lane i has query i's.
    const u32 lengths = lane_index() < queries ? p.lengths[first_query + lane_index()] : 0;
    const u32 pages = divide_up(__reduce_max_sync(ALL_LANES, lengths), PAGE_KEYS);

    DEVICE u32 page_index(u32 count) const { return blockIdx.y + count * gridDim.y; }

    DEVICE void produce() const {
        if (!is_loading_warp() || lane_index() != 0) return;
        shared.queries.arrive_expecting(queries * sizeof shared.q[0]);
#pragma unroll 1
        for (u32 query = 0; query < queries; ++query) {
            load_box(&shared.q[query], params.q, 0, 0, first_query + query, shared.queries);
        }
#pragma unroll 1
        for (u32 count = 0; page_index(count) < pages; ++count) {
            const u32 stage = count % STAGES;
            const i64 page = p.page(sequence, page_index(count));
            Barrier& landed = shared.stages[stage].full;
            shared.stages[stage].start_filling(count / STAGES, PAGE_BYTES);
            load_box(&shared.codes[stage], params.codes, 0, 0, page, landed);
            load_bytes(shared.scales[stage], p.cache + page * PAGE_BYTES + PAGE_CODES, sizeof shared.scales[0], landed);
        }
    }

    DEVICE void consume(u32 consumer) const {
        constexpr int THREADS = CONSUMERS * WARPGROUP;
        HeadWeights<HEADS / 8> heads[QUERIES];
#pragma unroll
        for (int query = 0; query < QUERIES; ++query) {
            if (query >= queries) break;
            heads[query].load(p, first_query + query);
            hide_pages(p, first_query + query, pages, blockIdx.y * THREADS + threadIdx.x, gridDim.y * THREADS);
        }
        shared.queries.wait(0);
#pragma unroll 1
        for (u32 count = consumer; page_index(count) < pages; count += CONSUMERS) {
            const u32 stage = count % STAGES, row = warp_row() + scored_key();
            const u32 key = page_index(count) * PAGE_KEYS + row;
            shared.stages[stage].full.wait(count / STAGES);
            const float scale = shared.scales[stage][row];
#pragma unroll
            for (int query = 0; query < QUERIES; ++query) {
                if (query >= queries) break;
                Floats<4> dots[HEADS / 8];
                run_products([&] { multiply_boxes<e4m3>(dots, shared.codes[stage], 0, shared.q[query], false); }, dots);
                const float score = heads[query].score(dots) * scale;
                const bool is_seen = key < __shfl_sync(ALL_LANES, lengths, query);
                if (threadIdx.x % 4 < 2) p.scores_of(first_query + query)[key] = is_seen ? score : minus_infinity();
            }
            shared.stages[stage].empty.arrive_as_warp();
        }
    }
};

extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1)
    indexer_scores_sm90a(const __grid_constant__ Params p) {
    run_specialized<Scores>(p);
}
