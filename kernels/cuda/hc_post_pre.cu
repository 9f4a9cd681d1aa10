// hc/post_pre: one sublayer's post step and the next one's pre step.
//
//   Bytes     10 * hidden elements per token, where the two steps apart move 14 * hidden. Each block reads the
//             projection, 384 * hidden bytes, from L2.
//   FLOPs     244 * hidden per token.
//   Limit     L2 bandwidth, as for hc/pre.
//   Schedule  A block mixes up to 4 tokens as hc/post does, and keeps the new streams in shared memory as it
//             stores them. The rest is hc/pre.

#include "hc_coefficients.cuh"

template <class T> struct Params {
    MixParams<T> mix;
    PreParams<T> pre;
};

template <class T> DEVICE void hc_post_pre(const Params<T>& p) {
    __shared__ ReadScratch s_scratch;
    const StreamReader<T, ROWS> reader{p.pre.read, s_scratch};
#pragma unroll 1
    for (u32 token = 0; token < reader.tokens; ++token) {
        mix_streams(p.mix, reader.first_token + token, p.pre.read.hidden, [&](u32 at, const Floats<VECTOR<T>>& x) {
            store(reader.s_streams + token * reader.width + at, x);
        });
    }
    read_streams(p.pre, reader);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) hc_post_pre_##T(const Params<T> p) { hc_post_pre(p); }
FOR_ALL_TYPES(ENTRY)
