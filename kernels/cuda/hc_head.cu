// hc/head: collapses a token's four streams ahead of the final norm.
//
//   Bytes     5 * hidden elements per token: the streams are read once. Each block reads the projection,
//             64 * hidden bytes, from L2.
//   FLOPs     48 * hidden per token.
//   Limit     Memory and L2 about equally: a block reads 2 to 4 bytes of projection for each byte of streams.
//   Schedule  As hc/pre, but all warps share the projection's 4 rows and divide its columns.

#include "hc_read.cuh"

template <class T> DEVICE void hc_head(const ReadParams<T>& p) {
    __shared__ ReadScratch s_scratch;
    const StreamReader<T, STREAMS> reader{p, s_scratch};
    reader.fetch_streams();
    reader.project();

    float pre = 0.0f;
    if (reader.owns_token()) {
        pre = sigmoid(reader.logit(reader.lane % STREAMS, p.alpha[0], reader.norm_factor())) + p.hc_epsilon;
    }
    reader.collapse(pre);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) hc_head_##T(const ReadParams<T> p) { hc_head(p); }
FOR_ALL_TYPES(ENTRY)
