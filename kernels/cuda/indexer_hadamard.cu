// indexer/hadamard: the orthonormal Hadamard transform of rows of 128 channels, and V4's rounding of it to FP4.
//
//   Bytes     2 or 3 elements per channel.
//   FLOPs     8 per channel, and about 10 more to round.
//   Limit     Memory.
//   Schedule  Sixteen lanes hold a row. Three of the seven butterfly steps stay in a lane, and four are shuffles.

#include "narrow_floats.cuh"

constexpr int THREADS = 256;
constexpr int WIDTH = 128;
constexpr int ROW_LANES = WIDTH / 8;
constexpr int FP4_GROUP = 32;
static_assert(WIDTH == 128, "the normalisation below is 1 / sqrt(128)");
static_assert(is_whole_warps(THREADS) && WARP % ROW_LANES == 0, "a row's butterflies stay within one full warp");
static_assert(FP4_GROUP % 8 == 0 && WIDTH % FP4_GROUP == 0, "an FP4 group is whole lanes of one row");

template <class T> struct Params {
    const T* x;  // [rows, 128]
    T* out;      // [rows, 128]
    T* rounded;  // [rows, 128], or null
    u64 rows;
};

template <class T> DEVICE void indexer_hadamard(const Params<T>& p) {
    const u64 first = (u64(blockIdx.x) * THREADS + threadIdx.x) * 8;
    const bool exists = first < p.rows * WIDTH;  // lanes past the last row still join the shuffles
    Floats<8> x = {};
    if (exists) x = load<8>(p.x + first);
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
        const Floats<8> old = x;
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = old[i ^ distance] + (i & distance ? -old[i] : old[i]);
    }
#pragma unroll
    for (int distance = 1; distance < ROW_LANES; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = fmaf(sign, x[i], __shfl_xor_sync(FULL_MASK, x[i], distance));
    }
    if (exists) x = store(p.out + first, scaled(0.088388347648318441f, x));  // 1 / sqrt(128)
    if (!p.rounded) return;

    const float amax = warp_reduce_max<FP4_GROUP / 8>(abs_max(x, 6.0f * 0x1p-126f));
    const float scale = next_power_of_two(amax * (1.0f / 6.0f)), inverse = 1.0f / scale;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = round_e2m1(x[i] * inverse) * scale;
    if (exists) store(p.rounded + first, x);
}

#define ENTRY(T)                                          \
    extern "C" __global__ void __launch_bounds__(THREADS) \
        indexer_hadamard_##T(const Params<T> p) { indexer_hadamard(p); }
FOR_ALL_TYPES(ENTRY)
