// moe/combine: un-permutes the experts' outputs, sums them by the routing weights, and adds the shared experts'.
//
//   Bytes     A row per selected expert, and one or two per token.
//   FLOPs     2 per element read.
//   Limit     Memory.
//   Schedule  A thread takes 16 bytes of one token's output, and adds its experts in top-k order, in float32.

#include "common.cuh"

constexpr int MAX_THREADS = 256;
static_assert(is_whole_warps(MAX_THREADS), "every warp shuffles its token's indices and weights with a full mask");

template <class T> struct Params {
    const T* rows;         // [rows, hidden]
    const int* places;     // [tokens, top_k]: permutation indices into `rows`; -1 adds nothing
    const float* weights;  // [tokens, top_k]
    const T* shared;       // [tokens, hidden], or null
    T* out;                // [tokens, hidden]
    u64 hidden;
    u32 top_k;
    float shared_scale;
};

template <class T> DEVICE void moe_combine(const Params<T>& p) {
    constexpr int N = VECTOR<T>;
    const u64 token = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * N;
    const bool has_expert = lane_index() < p.top_k, exists = column < p.hidden;
    const int own_row = has_expert ? p.places[token * p.top_k + lane_index()] : -1;
    const float own_weight = has_expert ? p.weights[token * p.top_k + lane_index()] : 0.0f;

    Floats<N> out = {};
    if (p.shared && exists) out = scaled(p.shared_scale, load<N>(p.shared + token * p.hidden + column));
    // Four loads are in flight together.
#pragma unroll 1
    for (u32 first = 0; first < p.top_k; first += 4) {
        Packed<T, N> rows[4] = {};
        float weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const i64 row = __shfl_sync(FULL_MASK, own_row, first + i);
            const float weight = __shfl_sync(FULL_MASK, own_weight, first + i);
            weights[i] = row >= 0 ? weight : 0.0f;
            const T* g_row = p.rows + row * p.hidden + column;
            if (row >= 0 && exists) rows[i] = *reinterpret_cast<const Packed<T, N>*>(g_row);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) add_scaled(out, weights[i], unpack(rows[i]));
    }
    if (exists) store(p.out + token * p.hidden + column, out);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS) moe_combine_##T(const Params<T> p) { moe_combine(p); }
FOR_ALL_TYPES(ENTRY)
