// moe/dispatch: sorts the tokens' choices by expert, stably, and copies each token's row to each of its places.
//
//   Bytes     A row per token, a row per choice, and about 16 more per choice.
//   FLOPs     None.
//   Limit     Memory; the latency of three launches for a few tokens.
//   Schedule  `rank` gives a block 128 choices and a thread to each expert, which counts its own among them. `scan`
//             adds up each expert's counts over the blocks, and then the experts. `scatter` gives a block a token,
//             whose row it reads once. No step uses atomics, so the order never varies.

#include "common.cuh"

constexpr int CHUNK = 128;
constexpr int MAX_EXPERTS = 1024;
constexpr int SCATTER_THREADS = 256;

struct Params {
    const char* x;          // [tokens, row bytes]
    const float* x_scales;  // [tokens, scales]
    const int* ids;         // [tokens, top_k]
    char* out;              // [tokens * top_k, row bytes]
    float* out_scales;      // [tokens * top_k, scales]
    int* offsets;           // [experts + 1]
    int* places;            // [tokens, top_k]; between the launches, a choice's rank within its chunk and expert
    u32* counts;            // [chunks, experts]; after `scan`, the expert's choices in earlier chunks
    u64 x_stride_bytes;
    u32 row_bytes, scales, choices, top_k;
    u32 first_expert, experts;  // those of this rank; other choices get no place

    // The expert of this rank that a choice names, or else `experts` or more.
    DEVICE u32 expert_of(u32 choice) const { return ids[choice] - first_expert; }
};

// At least CHUNK threads, and one for each expert.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS) moe_rank(const Params p) {
    __shared__ __align__(16) u32 s_experts[CHUNK];
    __shared__ int s_ranks[CHUNK];
    const u32 choice = blockIdx.x * CHUNK + threadIdx.x;
    if (threadIdx.x < CHUNK) {
        s_experts[threadIdx.x] = choice < p.choices ? p.expert_of(choice) : p.experts;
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
    if (threadIdx.x < CHUNK && choice < p.choices) p.places[choice] = s_ranks[threadIdx.x];
}

// One block, with a thread for each expert.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS) moe_scan(const Params p) {
    __shared__ u32 s_warp_totals[MAX_EXPERTS / WARP];
    u32 total = 0;
    if (threadIdx.x < p.experts) {
#pragma unroll 1
        for (u32 chunk = 0; chunk * CHUNK < p.choices; ++chunk) {
            u32& count = p.counts[u64(chunk) * p.experts + threadIdx.x];
            const u32 own = count;
            count = total;
            total += own;
        }
    }
    const u32 within_warp = running_sum(total);
    if (lane_index() == WARP - 1) s_warp_totals[warp_index()] = within_warp;
    __syncthreads();
    const u32 earlier = __reduce_add_sync(ALL_LANES, lane_index() < warp_index() ? s_warp_totals[lane_index()] : 0);
    if (threadIdx.x < p.experts) p.offsets[threadIdx.x + 1] = earlier + within_warp;
    if (threadIdx.x == 0) p.offsets[0] = 0;
}

extern "C" __global__ void __launch_bounds__(SCATTER_THREADS) moe_scatter(const Params p) {
    __shared__ int s_places[WARP];
    const u64 token = blockIdx.x;
    if (threadIdx.x < p.top_k) {
        const u32 choice = token * p.top_k + threadIdx.x, expert = p.expert_of(choice);
        int place = p.places[choice];
        if (place >= 0) place += p.offsets[expert] + p.counts[u64(choice / CHUNK) * p.experts + expert];
        p.places[choice] = s_places[threadIdx.x] = place;
    }
    __syncthreads();
    const auto copy_row = [&](const auto* g_row, auto* g_out, u32 width) {
#pragma unroll 1
        for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
            const auto piece = g_row[column];
#pragma unroll 1
            for (u32 choice = 0; choice < p.top_k; ++choice) {
                if (s_places[choice] >= 0) g_out[u64(s_places[choice]) * width + column] = piece;
            }
        }
    };
    copy_row(reinterpret_cast<const Words<4>*>(p.x + token * p.x_stride_bytes), reinterpret_cast<Words<4>*>(p.out),
             p.row_bytes / 16);
    copy_row(p.x_scales + token * p.scales, p.out_scales, p.scales);
}
