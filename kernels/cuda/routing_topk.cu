// routing/topk: scores the experts, keeps the best groups, chooses top_k experts and weights them.
//
//   Bytes     `experts` elements and 8 * top_k bytes per token. The bias stays in L2.
//   FLOPs     About 30 per expert, and top_k rounds of comparisons.
//   Limit     Latency: a token is one chain of dependent steps over at most 4 KB.
//   Schedule  A warp per token, and no block barrier. Lane l scores experts l, l + 32, ...; a row of logits need not
//             start on a 16-byte boundary, so they are read singly, coalesced. The lanes then divide themselves
//             among the groups. A ranking value and its index make one key, so a maximum both chooses and breaks
//             ties, towards the lower index. Lane i keeps the i-th choice, or looks it up in a hashed layer.
//             A lane's experts are in registers, so there is an entry for up to 384 experts and one for up to 1024.

#include "common.cuh"

constexpr int WARPS = 4;

enum class Scoring : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

template <class T> struct Params {
    const T* logits;       // [tokens, experts]
    const float* bias;     // [experts], or null
    const i64* token_ids;  // [tokens]
    const int* table;      // [vocabulary, top_k]: each token id's experts, or null if the ranking chooses
    int* ids;              // [tokens, top_k]
    float* weights;        // [tokens, top_k]
    u64 logits_stride;
    u32 tokens, experts, top_k;
    Scoring scoring;
    u32 groups, kept_groups;
    u32 group_lanes;    // the largest power of two with group_lanes * groups <= 32
    u32 sums_best_two;  // whether a group is worth its best two ranking values, or its best one
    u32 normalize;
    float scale;
};

DEVICE float sqrt_softplus(float z) {
    // Here softplus is e^z to float32 precision. Halving the exponent holds on after e^z itself has underflowed.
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
    const u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
    return u64(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? u32(key) : 0u);
}

// Fills in each expert's score and ranking value. A lane touches only its own experts.
template <int LANE_EXPERTS, class T>
DEVICE void score_experts(const Params<T>& p, const T* g_logits, float* s_scores, float* s_ranks) {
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
        s_ranks[i * WARP + lane] = biases[i];
        max = fmaxf(max, logits[i]);
    }

    float total = 0.0f;
    if (p.scoring == Scoring::SOFTMAX) {
        max = lane_max(max);
#pragma unroll 1
        for (u32 expert = lane; expert < p.experts; expert += WARP) {
            total += s_scores[expert] = expf(s_scores[expert] - max);
        }
        total = lane_sum(total);
    }
#pragma unroll 1
    for (u32 expert = lane; expert < p.experts; expert += WARP) {
        const float z = s_scores[expert];
        const float score = p.scoring == Scoring::SOFTMAX   ? z / total
                            : p.scoring == Scoring::SIGMOID ? sigmoid(z)
                                                            : sqrt_softplus(z);
        s_scores[expert] = score;
        s_ranks[expert] += score;
    }
}

// Sets the ranking values of all but the best groups to -inf.
template <class T> DEVICE void reject_groups(const Params<T>& p, float* s_ranks) {
    const u32 lane = threadIdx.x % WARP, group = lane / p.group_lanes, size = p.experts / p.groups;
    const u32 end = group < p.groups ? size : 0;
    // Groups that lie an even number of their lanes apart would meet in the same banks, so each starts its round at
    // another member.
    const u32 start = size / p.group_lanes % 2 ? 0 : group * p.group_lanes % size;
    const auto rank = [&](u32 i) -> float& {
        return s_ranks[group * size + start + i - (start + i < size ? 0 : size)];
    };

    float best = minus_infinity(), second = minus_infinity();
#pragma unroll 1
    for (u32 i = lane % p.group_lanes; i < end; i += p.group_lanes) {
        second = fmaxf(second, fminf(best, rank(i)));
        best = fmaxf(best, rank(i));
    }
#pragma unroll 1
    for (u32 mask = 1; mask < p.group_lanes; mask *= 2) {
        const float other_best = __shfl_xor_sync(ALL_LANES, best, mask);
        second = fmaxf(fmaxf(second, __shfl_xor_sync(ALL_LANES, second, mask)), fminf(best, other_best));
        best = fmaxf(best, other_best);
    }

    const float worth = p.sums_best_two ? best + second : best;
    u32 better_groups = 0;
#pragma unroll 1
    for (u32 other = 0; other < p.groups; ++other) {
        const float other_worth = __shfl_sync(ALL_LANES, worth, other * p.group_lanes);
        better_groups += make_key(other_worth, other) > make_key(worth, group);
    }
    if (better_groups < p.kept_groups) return;
#pragma unroll 1
    for (u32 i = lane % p.group_lanes; i < end; i += p.group_lanes) rank(i) = minus_infinity();
}

// Returns the expert of place `lane` in the ranking, or 0 in lanes from top_k on.
template <int LANE_EXPERTS, class T> DEVICE u32 choose_experts(const Params<T>& p, const float* s_ranks) {
    const u32 lane = threadIdx.x % WARP;
    u64 keys[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        const u32 expert = i * WARP + lane;
        keys[i] = expert < p.experts ? make_key(s_ranks[expert], expert) : 0;
    }
    u32 choice = 0;
    u64 last = 0;  // each round takes the largest key below the last one taken
#pragma unroll 1
    for (u32 place = 0; place < p.top_k; ++place) {
        u64 best = 0;
#pragma unroll
        for (const u64 key : keys) best = (place == 0 || key < last) && key > best ? key : best;
        last = warp_max(best);
        if (lane == place) choice = key_index(last);
    }
    return choice;
}

template <int MAX_EXPERTS, class T> DEVICE void routing_topk(const Params<T>& p) {
    static_assert(MAX_EXPERTS % WARP == 0, "every lane has as many experts");
    constexpr int LANE_EXPERTS = MAX_EXPERTS / WARP;
    __shared__ float s_scores[WARPS][MAX_EXPERTS], s_ranks[WARPS][MAX_EXPERTS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u64 token = u64(blockIdx.x) * WARPS + warp;
    if (token >= p.tokens) return;

    score_experts<LANE_EXPERTS>(p, p.logits + token * p.logits_stride, s_scores[warp], s_ranks[warp]);
    __syncwarp();
    if (p.kept_groups < p.groups) reject_groups(p, s_ranks[warp]);
    __syncwarp();
    const u32 expert = !p.table       ? choose_experts<LANE_EXPERTS>(p, s_ranks[warp])
                       : lane < p.top_k ? p.table[p.token_ids[token] * p.top_k + lane]
                                        : 0;

    // The score is kept apart from the ranking value: subtracting a large bias again would cancel it away.
    float weight = lane < p.top_k ? s_scores[warp][expert] : 0.0f;
    if (p.normalize) weight /= lane_sum(weight) + 1e-20f;
    if (lane < p.top_k) {
        p.ids[token * p.top_k + lane] = expert;
        p.weights[token * p.top_k + lane] = p.scale * weight;
    }
}

#define ENTRY(NAME, MAX_EXPERTS, T)                                                           \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) NAME##_##T(const Params<T> p) { \
        routing_topk<MAX_EXPERTS>(p);                                                         \
    }
#define ENTRIES(T) ENTRY(routing_topk, 384, T) ENTRY(routing_topk_wide, 1024, T)
FOR_ALL_TYPES(ENTRIES)
