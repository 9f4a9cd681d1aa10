// The second launch of hc/pre, hc/post_pre and hc/head: a token's mixing coefficients, and the weighted sum of its
// streams.
//
//   Bytes     5 * hidden elements per token, and 100 for each split.
//   FLOPs     8 * hidden per token.
//   Limit     Memory. With few tokens, Sinkhorn's chain of divisions.
//   Schedule  A block takes one token, or a slice of its channels if tokens are few. Its warps add up the splits in a
//             fixed order. Eight then sum the weighted streams, while a ninth runs Sinkhorn.

#include "hc_sums.cuh"

constexpr int WARPS = 8;
static_assert(MAX_SPLITS % WARPS == 0, "each warp adds the same number of splits");
static_assert(STREAMS * STREAMS <= WARP, "Sinkhorn keeps one element of its matrix in each lane");

template <class T> struct Params {
    const T* streams;          // [tokens, 4, hidden]
    const float* sums;         // [tokens, splits, SUM_WIDTH]
    const float* base;         // [rows]
    const float* alpha;
    const float* norm_factor;  // [tokens], or null
    T* out;                    // [tokens, hidden]
    float* post;               // [tokens, 4]; null in hc/head
    float* comb;               // [tokens, 4, 4]
    u32 hidden, splits, rows;
    u32 iterations;            // of Sinkhorn
    float norm_epsilon, hc_epsilon;
};

// Lane 4i + j of each half warp holds element (i, j).
DEVICE float row_sum(float element) { return warp_reduce_sum<STREAMS>(element); }
DEVICE float column_sum(float element) { return warp_reduce_sum<STREAMS, STREAMS>(element); }

DEVICE float sinkhorn(float logit, u32 iterations, float epsilon) {
    float element = expf(logit - warp_reduce_max<STREAMS>(logit));
    element = element / row_sum(element) + epsilon;
    element /= column_sum(element) + epsilon;
#pragma unroll 1
    for (u32 iteration = 1; iteration < iterations; ++iteration) {
        element = __fdividef(element, row_sum(element) + epsilon);
        element = __fdividef(element, column_sum(element) + epsilon);
    }
    return element;
}

// Returns alpha * factor * (projection * streams) + base for row `lane`, to every warp of the block.
template <class T> DEVICE float logit_of_lane(const Params<T>& p, u64 token) {
    __shared__ float s_sums[WARPS][SUM_WIDTH];
    const u32 lane = lane_index(), warp = warp_index(), row = min(lane, p.rows - 1);
    const float alpha = p.alpha[min(row / STREAMS, 2)], base = p.base[row];
    if (warp < WARPS) {
        const float* g_sums = p.sums + (token * p.splits + warp) * SUM_WIDTH + (lane < SQUARES ? row : SQUARES);
        Floats<MAX_SPLITS / WARPS> own;
#pragma unroll
        for (int i = 0; i < MAX_SPLITS / WARPS; ++i) {
            own[i] = warp + i * WARPS < p.splits ? g_sums[i * WARPS * SUM_WIDTH] : 0.0f;
        }
        s_sums[warp][lane] = total(own);
    }
    __syncthreads();
    Floats<WARPS> by_warp;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) by_warp[other] = s_sums[other][lane];
    const float sum = total(by_warp), squares = __shfl_sync(FULL_MASK, sum, SQUARES);
    const float factor =
        p.norm_factor ? p.norm_factor[token] : inverse_rms(squares, STREAMS * p.hidden, p.norm_epsilon);
    return fmaf(alpha, factor * sum, base);
}

template <class T> DEVICE void write_coefficients(const Params<T>& p, u64 token, float logit) {
    const u32 lane = lane_index();
    if (lane / STREAMS == 1) p.post[token * STREAMS + lane % STREAMS] = 2.0f * sigmoid(logit);
    const float comb_logit = __shfl_sync(FULL_MASK, logit, 2 * STREAMS + lane % (STREAMS * STREAMS));
    const float comb = sinkhorn(comb_logit, p.iterations, p.hc_epsilon);
    if (lane < STREAMS * STREAMS) p.comb[token * STREAMS * STREAMS + lane] = comb;
}

template <class T> DEVICE void hc_collapse(const Params<T>& p) {
    constexpr int N = VECTOR<T>;
    const u64 token = blockIdx.x;
    const T* const g_streams = p.streams + token * STREAMS * p.hidden;
    const bool is_summing = warp_index() < WARPS;
    u32 channel = (blockIdx.y * WARPS * WARP + threadIdx.x) * N;
    // The first loads need not wait for the coefficients.
    StreamVectors<T, N> x = {};
    if (is_summing && channel < p.hidden) x = x.load(g_streams + channel, p.hidden);
    const float logit = logit_of_lane(p, token);
    if (!is_summing) {
        if (p.post && blockIdx.y == 0) write_coefficients(p, token, logit);
        return;
    }
    const float gate = sigmoid(logit) + p.hc_epsilon;
    Floats<STREAMS> pre;
#pragma unroll
    for (int stream = 0; stream < STREAMS; ++stream) pre[stream] = __shfl_sync(FULL_MASK, gate, stream);
#pragma unroll 1
    while (channel < p.hidden) {
        Floats<N> out = {};
#pragma unroll
        for (int stream = 0; stream < STREAMS; ++stream) add_scaled(out, pre[stream], unpack(x.streams[stream]));
        store(p.out + token * p.hidden + channel, out);
        channel += gridDim.y * WARPS * WARP * N;
        if (channel < p.hidden) x = x.load(g_streams + channel, p.hidden);
    }
}

#define ENTRY(T)                                                     \
    extern "C" __global__ void __launch_bounds__((WARPS + 1) * WARP) \
        hc_collapse_##T(const Params<T> p) { hc_collapse(p); }
FOR_ALL_TYPES(ENTRY)

struct LateParams {
    Params<float> common;  // without streams or out
    float* pre;            // [tokens, 4]
};

// The second launch of the late operations, which have summed the streams already. It takes a block for each token.
extern "C" __global__ void __launch_bounds__(WARPS * WARP) hc_late_coefficients(const LateParams late) {
    const Params<float>& p = late.common;
    const u64 token = blockIdx.x;
    const float logit = logit_of_lane(p, token);
    if (warp_index() != 0) return;
    if (lane_index() < STREAMS) late.pre[token * STREAMS + lane_index()] = sigmoid(logit) + p.hc_epsilon;
    write_coefficients(p, token, logit);
}
