// fp16/add_norm: scales and adds a residual, stores the sum, and normalises it before it is rounded.
//
//   Bytes     4 * hidden elements per token. The weight stays in L2.
//   FLOPs     7 per channel.
//   Limit     Memory; launch latency for a few tokens.
//   Schedule  A block per token. Each thread keeps up to 16 channels of the float32 sum in registers across the
//             block's one reduction, so nothing is read twice, and an fp16 sum that overflows is never read back.

#include "common.cuh"

constexpr int MAX_THREADS = 1024;
constexpr int THREAD_CHANNELS = 16;
static_assert(is_whole_warps(MAX_THREADS), "block_reduce_sum needs whole warps");
static_assert(MAX_THREADS * THREAD_CHANNELS >= 16384, "one block must hold the contract's largest hidden size");

template <class T> struct Params {
    const T* x;         // [tokens, hidden]
    const T* residual;  // [tokens, hidden]
    const T* weight;    // [hidden]
    T* out;             // [tokens, hidden]
    T* residual_out;    // [tokens, hidden]
    u64 x_stride, residual_stride, out_stride, residual_out_stride;
    u32 hidden;         // at most THREAD_CHANNELS * blockDim.x
    float x_scale, residual_scale, epsilon;
};

template <class T> DEVICE void add_norm(const Params<T>& p) {
    constexpr int N = VECTOR<T>, PASSES = THREAD_CHANNELS / N;
    static_assert(THREAD_CHANNELS % N == 0, "a thread holds whole 16-byte vectors");
    const u64 token = blockIdx.x;
    const auto channel = [](int pass) { return (pass * blockDim.x + threadIdx.x) * N; };

    // All loads come before any store, so that they are in flight together.
    Floats<N> sum[PASSES];
    float squares = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        if (channel(pass) >= p.hidden) continue;
        sum[pass] = scaled(p.x_scale, load<N>(p.x + token * p.x_stride + channel(pass)));
        add_scaled(sum[pass], p.residual_scale, load<N>(p.residual + token * p.residual_stride + channel(pass)));
        squares = dot(sum[pass], sum[pass], squares);
    }
    const float factor = inverse_rms(block_reduce_sum(squares), p.hidden, p.epsilon);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        if (channel(pass) >= p.hidden) continue;
        const Floats<N> weight = load<N>(p.weight + channel(pass));
        store(p.residual_out + token * p.residual_out_stride + channel(pass), sum[pass]);
        store(p.out + token * p.out_stride + channel(pass), normalized(sum[pass], factor, weight));
    }
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) add_norm_##T(const Params<T> p) { add_norm(p); }
FOR_ALL_TYPES(ENTRY)
