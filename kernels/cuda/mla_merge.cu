// mla/merge: merges partial attention outputs by their log-sum-exps, as vLLM's merge_attn_states does.
//
//   Bytes     A row of each part and of the output, with 4 more for each.
//   FLOPs     2 per element of a part.
//   Limit     Memory.
//   Schedule  A thread takes 16 bytes of one row, and computes the row's weights itself. A part without keys may hold
//             anything, so the thread skips it and does not multiply it by 0.

#include "online_softmax.cuh"

constexpr int THREADS = 256;

template <class T> struct Params {
    const T* parts;         // [parts, rows, width]
    const float* part_lse;  // [parts, rows]
    T* out;                 // [rows, width]
    float* lse;             // [rows]
    u64 part_stride, out_stride;
    u32 part_count, rows;
    u64 width;
};

template <class T> DEVICE void mla_merge(const Params<T>& p) {
    constexpr int N = VECTOR<T>;
    const u32 vector = blockIdx.x * THREADS + threadIdx.x, vectors = u32(p.width) / N;
    const u64 row = vector / vectors, column = vector % vectors * N;
    if (row >= p.rows) return;

    // In base e: converting a large log-sum-exp to base 2 would round it.
    float max = NO_LOGIT, sum = 0.0f;
    Floats<N> out = {};
#pragma unroll 2
    for (u64 part_row = row; part_row < u64(p.part_count) * p.rows; part_row += p.rows) {
        const float lse = p.part_lse[part_row];
        if (lse == minus_infinity()) continue;
        const float smaller = exp2_approx(-fabsf(lse - max) * LOG2_E);
        const float rescale = lse > max ? smaller : 1.0f, weight = lse > max ? 1.0f : smaller;
        out = scaled(rescale, out);
        add_scaled(out, weight, load<N>(p.parts + part_row * p.part_stride + column));
        sum = fmaf(sum, rescale, weight);
        max = fmaxf(max, lse);
    }
    store(p.out + row * p.out_stride + column, scaled(sum == 0.0f ? 0.0f : 1.0f / sum, out));
    if (column == 0) p.lse[row] = fmaf(__log2f(sum), LN_2, max);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) mla_merge_##T(const Params<T> p) { mla_merge(p); }
FOR_ALL_TYPES(ENTRY)
