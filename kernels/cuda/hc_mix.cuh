// mHC's post step on one token's residual streams.
#pragma once

#include "common.cuh"

constexpr int STREAMS = 4;

template <class T> struct MixParams {
    const T* streams;   // [tokens, 4, hidden]
    const T* update;    // [tokens, hidden]
    const float* post;  // [tokens, 4]
    const float* comb;  // [tokens, 4 (from), 4 (to)]
    T* out;             // [tokens, 4, hidden]
};

// The whole block computes and stores the new streams. `keep` receives the offset and the rounded values of each stored
// vector.
template <class T, class Keep> DEVICE void mix_streams(const MixParams<T>& p, u64 token, u32 hidden, Keep keep) {
    constexpr int N = VECTOR<T>;
    const u64 first_stream = token * STREAMS;
    const Floats<STREAMS> post = load<STREAMS>(p.post + first_stream);
    const Floats<STREAMS * STREAMS> comb = load<STREAMS * STREAMS>(p.comb + first_stream * STREAMS);
#pragma unroll 1
    for (u32 column = threadIdx.x * N; column < hidden; column += blockDim.x * N) {
        const Floats<N> update = load<N>(p.update + token * hidden + column);
        Floats<N> streams[STREAMS];
#pragma unroll
        for (int from = 0; from < STREAMS; ++from) {
            streams[from] = load<N>(p.streams + (first_stream + from) * hidden + column);
        }
#pragma unroll
        for (int to = 0; to < STREAMS; ++to) {
            Floats<N> out = scaled(post[to], update);
#pragma unroll
            for (int from = 0; from < STREAMS; ++from) add_scaled(out, comb[from * STREAMS + to], streams[from]);
            keep(to * hidden + column, store(p.out + (first_stream + to) * hidden + column, out));
        }
    }
}
