// indexer/scores on Hopper.
//
//   Bytes     132 per key for each block of 4 queries, and 4 per query and key.
//   FLOPs     259 per key for each of 64 heads, used or not.
//   Limit     Memory in decode. With 4 queries, the ReLU and the sum over heads: 2 instructions per head and key.
//   Schedule  A block keeps up to 4 queries of one sequence in shared memory, and takes every n-th page. TMA streams
//             the pages through an eight-stage pipeline, and the two consumers take alternate pages. A page costs four
//             FP8 wgmma for each query.

#include "indexer.cuh"
#include "wgmma.cuh"

constexpr int QUERIES = 4;
constexpr int HEADS = 64;
constexpr int STAGES = 8;
static_assert(STAGES % CONSUMERS == 0, "a stage always has the same consumer");
static_assert(PAGE_KEYS == 64, "a page of keys is the M of one wgmma");
static_assert(WIDTH == 128, "a row of e4m3 must be as wide as the 128-byte swizzle");
static_assert(QUERIES <= WARP, "each query's length is held by one lane");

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
        PipelineStage stages[STAGES];

        DEVICE void init() {
            queries.init(1);
#pragma unroll
            for (auto& stage : stages) stage.init(1, 4);
        }
    };
    static_assert(sizeof(Shared) <= sizeof(Shared::q) + STAGES * PAGE_BYTES + 1024,
                  "the launcher adds 1 KiB for barriers");

    const Params& params;
    Shared& shared;
    const ScoreParams& p = params.scores;
    const u32 sequence = blockIdx.x / p.query_blocks, first = blockIdx.x % p.query_blocks * QUERIES;
    const u32 first_query = sequence * p.queries + first, queries = min(p.queries - first, QUERIES);
    // Lane i holds the length of query i.
    const u32 lengths = lane_index() < queries ? p.lengths[first_query + lane_index()] : 0;
    const u32 pages = ceil_div(__reduce_max_sync(FULL_MASK, lengths), PAGE_KEYS);

    DEVICE u32 page_index(u32 count) const { return blockIdx.y + count * gridDim.y; }

    DEVICE void produce() const {
        if (!is_tma_warp()) return;
        if (lane_index() == 0) {
            shared.queries.arrive_expect_tx(queries * sizeof shared.q[0]);
#pragma unroll 1
            for (u32 query = 0; query < queries; ++query) {
                tma_load(&shared.q[query], params.q, 0, 0, first_query + query, shared.queries);
            }
        }
        // The lanes look up 32 pages at once, so that only every 32nd load waits for the page table.
        int found = 0;
#pragma unroll 1
        for (u32 count = 0; page_index(count) < pages; ++count) {
            const u32 stage = count % STAGES, own = page_index(count + lane_index());
            if (count % WARP == 0 && own < pages) found = p.page(sequence, own);
            const i64 page = __shfl_sync(FULL_MASK, found, count % WARP);
            if (lane_index() != 0) continue;
            Barrier& full_barrier = shared.stages[stage].full;
            shared.stages[stage].acquire_expect_tx(count / STAGES, PAGE_BYTES);
            tma_load(&shared.codes[stage], params.codes, 0, 0, page, full_barrier);
            bulk_load(shared.scales[stage], p.cache + page * PAGE_BYTES + PAGE_CODES, sizeof shared.scales[0],
                      full_barrier);
        }
    }

    DEVICE void consume(u32 consumer) const {
        constexpr int THREADS = CONSUMERS * WARPGROUP;
        HeadWeights<HEADS / 8> heads[QUERIES];
#pragma unroll
        for (int query = 0; query < QUERIES; ++query) {
            if (query >= queries) break;
            heads[query].load(p, first_query + query);
            mask_pages(p, first_query + query, pages, blockIdx.y * THREADS + threadIdx.x, gridDim.y * THREADS);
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
                run_wgmma([&] { wgmma_boxes<e4m3>(dots, shared.codes[stage], 0, shared.q[query], false); }, dots);
                const float score = heads[query].score(dots) * scale;
                const bool is_visible = key < __shfl_sync(FULL_MASK, lengths, query);
                if (threadIdx.x % 4 < 2) p.scores_of(first_query + query)[key] = is_visible ? score : minus_infinity();
            }
            shared.stages[stage].empty.arrive_as_warp();
        }
    }
};

extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1)
    indexer_scores_sm90a(const __grid_constant__ Params p) {
    run_warp_specialized<Scores>(p);
}
