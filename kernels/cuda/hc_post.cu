// hc/post: mixes a token's four streams, adds the sublayer's output, and hands the next hc/pre its norm factor.
//
//   Bytes     9 * hidden elements per token.
//   FLOPs     44 * hidden per token.
//   Limit     Memory.
//   Schedule  A block per token, with the 20 coefficients in every thread's registers. A thread loads the same 16
//             bytes of each of the five inputs, stores four outputs, and sums the squares of what it stored.

#include "common.cuh"

constexpr int STREAMS = 4;
constexpr int MAX_THREADS = 256;

template <class T> struct Params {
    const T* streams;    // [tokens, 4, hidden]
    const T* update;     // [tokens, hidden]
    const float* post;   // [tokens, 4]
    const float* comb;   // [tokens, 4 (from), 4 (to)]
    T* out;              // [tokens, 4, hidden]
    float* norm_factor;  // [tokens]
    u32 hidden;
    float norm_epsilon;
};

template <class T> DEVICE void hc_post(const Params<T>& p) {
    constexpr int N = VECTOR<T>;
    const u64 token = blockIdx.x, first_stream = token * STREAMS;
    const Floats<STREAMS> post = load<STREAMS>(p.post + first_stream);
    const Floats<STREAMS * STREAMS> comb = load<STREAMS * STREAMS>(p.comb + first_stream * STREAMS);

    float squares = 0.0f;
#pragma unroll 1
    for (u32 column = threadIdx.x * N; column < p.hidden; column += blockDim.x * N) {
        const Floats<N> update = load<N>(p.update + token * p.hidden + column);
        Floats<N> streams[STREAMS];
#pragma unroll
        for (int from = 0; from < STREAMS; ++from) {
            streams[from] = load<N>(p.streams + (first_stream + from) * p.hidden + column);
        }
#pragma unroll
        for (int to = 0; to < STREAMS; ++to) {
            Floats<N> out = scaled(post[to], update);
#pragma unroll
            for (int from = 0; from < STREAMS; ++from) add_scaled(out, comb[from * STREAMS + to], streams[from]);
            const Floats<N> rounded = store(p.out + (first_stream + to) * p.hidden + column, out);
            squares += dot(rounded, rounded, 0.0f);
        }
    }
    squares = block_sum(squares);
    if (threadIdx.x == 0) p.norm_factor[token] = inverse_rms(squares, STREAMS * p.hidden, p.norm_epsilon);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS) hc_post_##T(const Params<T> p) { hc_post(p); }
FOR_ALL_TYPES(ENTRY)
