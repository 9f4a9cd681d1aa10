// hc/pre: a token's mixing coefficients, and the weighted sum of its four streams.
//
//   Bytes     5 * hidden elements per token: the streams are read once. Each block reads the projection,
//             384 * hidden bytes, from L2.
//   FLOPs     208 * hidden per token, nearly all in the 24 projections.
//   Limit     L2 bandwidth. Shared memory holds only 2 to 4 tokens at published widths, so a block reads 12 to 24
//             bytes of projection for each byte of streams.
//   Schedule  A block copies up to 4 tokens into shared memory. Each pair of warps multiplies all of them by 4 rows of
//             the projection, in float32. One warp per token then computes the coefficients, with a lane for each
//             element of the Sinkhorn matrix. Last, all warps sum the weighted streams.

#include "hc_coefficients.cuh"

template <class T> DEVICE void hc_pre(const PreParams<T>& p) {
    __shared__ ReadScratch s_scratch;
    const StreamReader<T, ROWS> reader{p.read, s_scratch};
    reader.fetch_streams();
    read_streams(p, reader);
}

#define ENTRY(T) extern "C" __global__ void __launch_bounds__(THREADS) hc_pre_##T(const PreParams<T> p) { hc_pre(p); }
FOR_ALL_TYPES(ENTRY)
