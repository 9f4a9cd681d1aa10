// Shared by the two indexer/scores kernels. Keys are the M side of the GEMM and heads the N side, so the sum over heads
// stays within four lanes.
#pragma once

#include "common.cuh"

constexpr int WIDTH = 128;
constexpr int PAGE_KEYS = 64;
// A page holds its keys in e4m3, and then their float32 scales.
constexpr int PAGE_CODES = PAGE_KEYS * WIDTH;
constexpr int PAGE_BYTES = PAGE_CODES + PAGE_KEYS * 4;
static_assert(PAGE_CODES % 16 == 0 && PAGE_BYTES % 16 == 0, "vector loads and TMA need 16-byte aligned pages");

struct ScoreParams {
    const char* q;          // e4m3 [batch * queries, heads, 128]
    const float* q_scales;  // [batch * queries, heads], or null
    const void* weights;    // [batch * queries, heads]
    const char* cache;
    const int* page_table;  // [batch, max_pages]
    const int* lengths;     // [batch * queries]: the keys that each query sees
    float* scores;          // [batch * queries, max_pages * 64]
    u32 queries, heads, max_pages;
    Element weight_type;
    float scale;
    u32 query_blocks;       // blocks of queries in a sequence

    DEVICE i64 page(u32 sequence, u32 index) const { return page_table[u64(sequence) * max_pages + index]; }
    DEVICE float* scores_of(u64 query) const { return scores + query * max_pages * PAGE_KEYS; }
};

// The weights of a lane's two heads in each block of eight. The queries' scales are positive, so they can be applied
// after the ReLU, and are folded in here.
template <int BLOCKS> struct HeadWeights {
    static_assert(BLOCKS * 8 <= 2 * WARP, "each lane loads the weights of two heads");
    float weights[2 * BLOCKS];

    DEVICE void load(const ScoreParams& p, u64 query) {
        // Each lane loads the weights of two heads, and shuffles distribute them.
        float own[2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 head = 2 * lane_index() + i;
            if (head >= p.heads) break;
            const u64 index = query * p.heads + head;
            own[i] = element_at(p.weights, p.weight_type, index) * (p.q_scales ? p.q_scales[index] : 1.0f) * p.scale;
        }
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i) {
            weights[i] = __shfl_sync(FULL_MASK, own[i % 2], i / 2 * 4 + threadIdx.x % 4);
        }
    }

    // The unscaled score of `scored_key()`.
    DEVICE float score(const Floats<4> (&dots)[BLOCKS]) const {
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; ++i) {
            sums[i / 2 % 2] = fmaf(weights[i / 4 * 2 + i % 2], fmaxf(dots[i / 4][i % 4], 0.0f), sums[i / 2 % 2]);
        }
        transpose_pair(sums[0], sums[1], 1);
        return warp_reduce_sum<2, 2>(sums[0] + sums[1]);
    }
};

// Which of a warp's 16 keys this lane holds the score of. Two lanes hold each score.
DEVICE u32 scored_key() { return lane_index() / 4 + threadIdx.x % 2 * 8; }

// Sets a query's scores to -inf from page `first` on. `threads` threads share the work, and this is number `thread`.
DEVICE void mask_pages(const ScoreParams& p, u64 query, u32 first, u32 thread, u32 threads) {
    const float masked = minus_infinity();
#pragma unroll 1
    for (u32 key = first * PAGE_KEYS + 4 * thread; key < p.max_pages * PAGE_KEYS; key += 4 * threads) {
        store(p.scores_of(query) + key, Floats<4>{{masked, masked, masked, masked}});
    }
}
