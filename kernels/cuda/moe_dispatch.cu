// moe/dispatch: stably sorts the (token, expert) pairs by expert, and copies each token's row once for each of its
// pairs.
//
//   Bytes     A row per token, a row per pair, and about 16 more per pair.
//   FLOPs     None.
//   Limit     Memory; the latency of three launches for a few tokens.
//   Schedule  A counting sort. `moe_rank` gives a block 128 pairs and a thread to each expert, which ranks its own
//             pairs among them. `moe_scan` takes prefix sums over the blocks, and then over the experts. `moe_scatter`
//             gives a block one token, whose row it reads once. No step uses atomics, so the order is deterministic.

#include "common.cuh"

constexpr int CHUNK = 128;
constexpr int MAX_EXPERTS = 1024;
constexpr int SCATTER_THREADS = 256;
// The counts that a thread of `moe_scan` has in flight. One at a time, their latency would exceed the whole copy's time.
constexpr int SCAN_BATCH = 16;
static_assert(CHUNK % 4 == 0, "moe_rank reads four ids with each 16-byte load");
static_assert(is_whole_warps(MAX_EXPERTS), "moe_rank and moe_scan give each expert a thread of one block");
static_assert(CHUNK <= MAX_EXPERTS, "moe_rank gives each pair of a chunk a thread, within its launch bounds");
static_assert(SCATTER_THREADS >= WARP, "moe_scatter gives each of up to 32 selected experts a thread");

struct Params {
    const char* x;              // [tokens, row bytes]
    const float* x_scales;      // [tokens, scales]
    const int* ids;             // [tokens, top_k]
    char* out;                  // [tokens * top_k, row bytes]
    float* out_scales;          // [tokens * top_k, scales]
    int* offsets;               // [experts + 1]
    int* places;                // [tokens, top_k]: permutation indices; before `moe_scatter`, ranks within a chunk
    u32* counts;                // [chunks, experts]; after `moe_scan`, the expert's pairs in earlier chunks
    u64 x_stride_bytes;
    u32 row_bytes, scales, pairs, top_k;
    u32 first_expert, experts;  // this expert-parallel rank's; pairs of other experts get index -1

    // The local index of a pair's expert, which is `experts` or more if another rank has it.
    DEVICE u32 expert_of(u32 pair) const { return ids[pair] - first_expert; }
};

// At least CHUNK threads, and one for each expert.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS) moe_rank(const Params p) {
    __shared__ __align__(16) u32 s_experts[CHUNK];
    __shared__ int s_ranks[CHUNK];
    const u32 pair = blockIdx.x * CHUNK + threadIdx.x;
    if (threadIdx.x < CHUNK) {
        s_experts[threadIdx.x] = pair < p.pairs ? p.expert_of(pair) : p.experts;
        s_ranks[threadIdx.x] = -1;
    }
    __syncthreads();
    if (threadIdx.x < p.experts) {
        u32 count = 0;
#pragma unroll 1
        for (u32 first = 0; first < CHUNK; first += 4) {
            const Words<4> experts = load_words<4>(s_experts + first);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (experts.words[i] == threadIdx.x) s_ranks[first + i] = count++;
            }
        }
        p.counts[u64(blockIdx.x) * p.experts + threadIdx.x] = count;
    }
    __syncthreads();
    if (threadIdx.x < CHUNK && pair < p.pairs) p.places[pair] = s_ranks[threadIdx.x];
}

// One block, with a thread for each expert.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS) moe_scan(const Params p) {
    __shared__ u32 s_warp_totals[MAX_EXPERTS / WARP];
    u32 total = 0;
    if (threadIdx.x < p.experts) {
        const u32 chunks = ceil_div(p.pairs, CHUNK);
#pragma unroll 1
        for (u32 first = 0; first < chunks; first += SCAN_BATCH) {
            u32* const g_counts = p.counts + u64(first) * p.experts + threadIdx.x;
            u32 counts[SCAN_BATCH];
#pragma unroll
            for (u32 i = 0; i < SCAN_BATCH; ++i) counts[i] = first + i < chunks ? g_counts[i * p.experts] : 0;
#pragma unroll
            for (u32 i = 0; i < SCAN_BATCH; ++i) {
                if (first + i < chunks) g_counts[i * p.experts] = total;
                total += counts[i];
            }
        }
    }
    const u32 within_warp = warp_inclusive_sum(total);
    if (lane_index() == WARP - 1) s_warp_totals[warp_index()] = within_warp;
    __syncthreads();
    const u32 earlier = __reduce_add_sync(FULL_MASK, lane_index() < warp_index() ? s_warp_totals[lane_index()] : 0);
    if (threadIdx.x < p.experts) p.offsets[threadIdx.x + 1] = earlier + within_warp;
    if (threadIdx.x == 0) p.offsets[0] = 0;
}

extern "C" __global__ void __launch_bounds__(SCATTER_THREADS) moe_scatter(const Params p) {
    __shared__ int s_rows[WARP];
    const u64 token = blockIdx.x;
    if (threadIdx.x < p.top_k) {
        const u32 pair = token * p.top_k + threadIdx.x, expert = p.expert_of(pair);
        int row = p.places[pair];
        if (row >= 0) row += p.offsets[expert] + p.counts[u64(pair / CHUNK) * p.experts + expert];
        p.places[pair] = s_rows[threadIdx.x] = row;
    }
    __syncthreads();
    const auto copy_row = [&](const auto* g_row, auto* g_out, u32 width) {
#pragma unroll 1
        for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
            const auto value = g_row[column];
#pragma unroll 1
            for (u32 pair = 0; pair < p.top_k; ++pair) {
                if (s_rows[pair] >= 0) g_out[u64(s_rows[pair]) * width + column] = value;
            }
        }
    };
    copy_row(reinterpret_cast<const Words<4>*>(p.x + token * p.x_stride_bytes), reinterpret_cast<Words<4>*>(p.out),
             p.row_bytes / 16);
    copy_row(p.x_scales + token * p.scales, p.out_scales, p.scales);
}
