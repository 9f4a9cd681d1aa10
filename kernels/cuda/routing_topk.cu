// routing/topk: grouped top-k routing. It scores the experts, keeps the best groups, and selects and weights top_k.
//
//   Bytes     `experts` elements and 8 * top_k bytes per token. The bias stays in L2.
//   FLOPs     About 30 per expert, and top_k rounds of comparisons.
//   Limit     Latency: a token is one chain of dependent steps over at most 4 KB.
//   Schedule  A warp per token, and no block barrier. Lane l scores experts l, l + 32, ... A row of logits need not
//             start on a 16-byte boundary, so the loads are scalar and coalesced. The lanes then divide themselves
//             among the groups. A biased score and its index form one 64-bit key, so one maximum both selects and
//             breaks ties, towards the lower index. Lane i keeps the i-th selected expert, or looks it up in a
//             hash-routed layer. A lane keeps its experts in registers, so there is one kernel for up to 384 experts
//             and one for up to 1024.

#include "common.cuh"

constexpr int WARPS = 4;

enum class Scoring : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

template <class T> struct Params {
    const T* logits;       // [tokens, experts]
    const float* bias;     // [experts], or null
    const i64* token_ids;  // [tokens]
    const int* table;      // [vocabulary, top_k]: each token id's experts; null unless routing is by hash
    int* ids;              // [tokens, top_k]
    float* weights;        // [tokens, top_k]
    u64 logits_stride;
    u32 tokens, experts, top_k;
    Scoring scoring;
    u32 groups, kept_groups;
    u32 group_lanes;       // the largest power of two with group_lanes * groups <= 32
    u32 sums_top_two;      // whether the group score is the sum of the top two biased scores, or the top one
    u32 normalize;
    float scale;
};

DEVICE float sqrt_softplus(float z) {
    // Here softplus is e^z to float32 precision. Halving the exponent stays accurate after e^z has underflowed.
    if (z < -20.0f) return expf(0.5f * z);
    return sqrtf(fmaxf(z, 0.0f) + log1pf(expf(-fabsf(z))));
}

// Keys are distinct and above 0. Their order is that of the values, negative ones included, then lower index first.
DEVICE u64 make_key(float value, u32 index) {
    const u32 bits = __float_as_uint(value);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~index;
}

DEVICE u32 key_index(u64 key) { return ~u32(key); }

DEVICE u64 warp_max(u64 key) {
    const u32 high = __reduce_max_sync(FULL_MASK, u32(key >> 32));
    return u64(high) << 32 | __reduce_max_sync(FULL_MASK, key >> 32 == high ? u32(key) : 0u);
}

// Computes each expert's score, and its score plus bias. A lane touches only its own experts.
template <int LANE_EXPERTS, class T>
DEVICE void score_experts(const Params<T>& p, const T* g_logits, float* s_scores, float* s_biased) {
    const u32 lane = threadIdx.x % WARP;
    float logits[LANE_EXPERTS], biases[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        const u32 expert = i * WARP + lane;
        logits[i] = expert < p.experts ? to_float(g_logits[expert]) : minus_infinity();
        biases[i] = expert < p.experts && p.bias ? p.bias[expert] : 0.0f;
    }
    float max = minus_infinity();
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        s_scores[i * WARP + lane] = logits[i];
        s_biased[i * WARP + lane] = biases[i];
        max = fmaxf(max, logits[i]);
    }

    float total = 0.0f;
    if (p.scoring == Scoring::SOFTMAX) {
        max = warp_reduce_max(max);
#pragma unroll 1
        for (u32 expert = lane; expert < p.experts; expert += WARP) {
            total += s_scores[expert] = expf(s_scores[expert] - max);
        }
        total = warp_reduce_sum(total);
    }
#pragma unroll 1
    for (u32 expert = lane; expert < p.experts; expert += WARP) {
        const float z = s_scores[expert];
        const float score = p.scoring == Scoring::SOFTMAX   ? z / total
                            : p.scoring == Scoring::SIGMOID ? sigmoid(z)
                                                            : sqrt_softplus(z);
        s_scores[expert] = score;
        s_biased[expert] += score;
    }
}

// Sets the biased scores of all but the best groups to -inf.
template <class T> DEVICE void mask_groups(const Params<T>& p, float* s_biased) {
    const u32 lane = threadIdx.x % WARP, group = lane / p.group_lanes, size = p.experts / p.groups;
    const u32 end = group < p.groups ? size : 0;
    // Groups whose size is an even multiple of their lanes would have bank conflicts, so each starts at a different
    // expert and wraps around.
    const u32 start = size / p.group_lanes % 2 ? 0 : group * p.group_lanes % size;
    const auto biased = [&](u32 i) -> float& {
        return s_biased[group * size + start + i - (start + i < size ? 0 : size)];
    };

    float best = minus_infinity(), second = minus_infinity();
#pragma unroll 1
    for (u32 i = lane % p.group_lanes; i < end; i += p.group_lanes) {
        second = fmaxf(second, fminf(best, biased(i)));
        best = fmaxf(best, biased(i));
    }
#pragma unroll 1
    for (u32 mask = 1; mask < p.group_lanes; mask *= 2) {
        const float other_best = __shfl_xor_sync(FULL_MASK, best, mask);
        second = fmaxf(fmaxf(second, __shfl_xor_sync(FULL_MASK, second, mask)), fminf(best, other_best));
        best = fmaxf(best, other_best);
    }

    const float group_score = p.sums_top_two ? best + second : best;
    u32 better_groups = 0;
#pragma unroll 1
    for (u32 other = 0; other < p.groups; ++other) {
        const float other_score = __shfl_sync(FULL_MASK, group_score, other * p.group_lanes);
        better_groups += make_key(other_score, other) > make_key(group_score, group);
    }
    if (better_groups < p.kept_groups) return;
#pragma unroll 1
    for (u32 i = lane % p.group_lanes; i < end; i += p.group_lanes) biased(i) = minus_infinity();
}

// Returns the expert of rank `lane`, or 0 in lanes from top_k on.
template <int LANE_EXPERTS, class T> DEVICE u32 select_experts(const Params<T>& p, const float* s_biased) {
    const u32 lane = threadIdx.x % WARP;
    u64 keys[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        const u32 expert = i * WARP + lane;
        keys[i] = expert < p.experts ? make_key(s_biased[expert], expert) : 0;
    }
    u32 selected = 0;
    u64 last = 0;  // each round takes the largest key below the last one taken
#pragma unroll 1
    for (u32 rank = 0; rank < p.top_k; ++rank) {
        u64 best = 0;
#pragma unroll
        for (const u64 key : keys) best = (rank == 0 || key < last) && key > best ? key : best;
        last = warp_max(best);
        if (lane == rank) selected = key_index(last);
    }
    return selected;
}

template <int MAX_EXPERTS, class T> DEVICE void routing_topk(const Params<T>& p) {
    static_assert(MAX_EXPERTS % WARP == 0, "every lane holds the same number of experts");
    constexpr int LANE_EXPERTS = MAX_EXPERTS / WARP;
    __shared__ float s_scores[WARPS][MAX_EXPERTS], s_biased[WARPS][MAX_EXPERTS];
    static_assert(sizeof s_scores + sizeof s_biased <= MAX_STATIC_SHARED_BYTES,
                  "the scores exceed static shared memory");
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u64 token = u64(blockIdx.x) * WARPS + warp;
    if (token >= p.tokens) return;

    score_experts<LANE_EXPERTS>(p, p.logits + token * p.logits_stride, s_scores[warp], s_biased[warp]);
    __syncwarp();
    if (p.kept_groups < p.groups) mask_groups(p, s_biased[warp]);
    __syncwarp();
    const u32 expert = !p.table       ? select_experts<LANE_EXPERTS>(p, s_biased[warp])
                       : lane < p.top_k ? p.table[p.token_ids[token] * p.top_k + lane]
                                        : 0;

    // The weight is the unbiased score. Subtracting a large bias from the biased score would lose its low bits.
    float weight = lane < p.top_k ? s_scores[warp][expert] : 0.0f;
    if (p.normalize) weight /= warp_reduce_sum(weight) + 1e-20f;
    if (lane < p.top_k) {
        p.ids[token * p.top_k + lane] = expert;
        p.weights[token * p.top_k + lane] = p.scale * weight;
    }
}

#define ENTRY(NAME, MAX_EXPERTS, T)                                                            \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) NAME##_##T(const Params<T> p) { \
        routing_topk<MAX_EXPERTS>(p);                                                          \
    }
#define ENTRIES(T) ENTRY(routing_topk, 384, T) ENTRY(routing_topk_wide, 1024, T)
FOR_ALL_TYPES(ENTRIES)
