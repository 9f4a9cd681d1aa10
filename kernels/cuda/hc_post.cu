// hc/post: mixes a token's four streams, adds the sublayer's output, and hands the next hc/pre its norm factor.
//
//   Bytes     9 * hidden elements per token.
//   FLOPs     44 * hidden per token.
//   Limit     Memory.
//   Schedule  A block per token, with the 20 coefficients in every thread's registers. A thread loads the same 16
//             bytes of each of the five inputs, stores four outputs, and sums the squares of what it stored. With few
//             tokens a block is so large that each thread does that only once.

#include "hc_mix.cuh"

template <class T> struct Params {
    MixParams<T> mix;
    float* norm_factor;  // [tokens]
    u32 hidden;
    float norm_epsilon;
};

template <class T> DEVICE void hc_post(const Params<T>& p) {
    constexpr int N = VECTOR<T>;
    const Mixer<T, N> mixer{p.mix, blockIdx.x, p.hidden};
    float squares = 0.0f;
#pragma unroll 1
    for (u32 channel = threadIdx.x * N; channel < p.hidden; channel += blockDim.x * N) {
        const StreamVectors<T, N> mixed = mixer.finish(mixer.fetch(channel), channel, true);
#pragma unroll
        for (const auto& stream : mixed.streams) squares += dot(unpack(stream), unpack(stream), 0.0f);
    }
    squares = block_reduce_sum(squares);
    if (threadIdx.x == 0) p.norm_factor[blockIdx.x] = inverse_rms(squares, STREAMS * p.hidden, p.norm_epsilon);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_BLOCK_THREADS) hc_post_##T(const Params<T> p) { hc_post(p); }
FOR_ALL_TYPES(ENTRY)
