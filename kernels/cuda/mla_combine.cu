// The combine step of split-KV attention: merges the partial results of the parts that shared a sequence.
//
//   Bytes     2056 per row and part, and 1028 per row.
//   FLOPs     1024 per row and part.
//   Limit     L2, where the parts have just left their results.
//   Schedule  A warp per row adds the parts in order. A sequence that was not split has already been written.

#include "split_attention.cuh"

constexpr int WARPS = 4;
constexpr int PASSES = V_HEAD_DIM / (4 * WARP);
static_assert(V_HEAD_DIM % (4 * WARP) == 0, "every lane takes the same number of float4 vectors of a row");

template <class T> DEVICE void mla_combine(const SplitParams<T>& p) {
    const u32 sequence = blockIdx.x, row = blockIdx.y * WARPS + warp_index(), lane = lane_index();
    const PartRange parts = p.spans[sequence];
    if (parts.first == parts.last || row >= p.rows) return;
    const auto part_row = [&](u32 part) { return u64(parts.split_index(part)) * p.rows + row; };

    Softmax total;
#pragma unroll 1
    for (u32 part = parts.first + lane; part <= parts.last; part += WARP) {
        total.max = fmaxf(total.max, p.part_softmax[part_row(part)].max);
    }
    total.max = warp_reduce_max(total.max);

    Floats<4> out[PASSES] = {};
#pragma unroll 2
    for (u32 part = parts.first; part <= parts.last; ++part) {
        const Softmax own = p.part_softmax[part_row(part)];
        const float weight = exp2_approx(own.max - total.max);
        total.sum = fmaf(weight, own.sum, total.sum);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const float* g_own = p.part_out + part_row(part) * V_HEAD_DIM + (pass * WARP + lane) * 4;
            add_scaled(out[pass], weight, load<4>(g_own));
        }
    }
    const u64 out_row = u64(sequence) * p.rows + row;
    const float normalizer = p.normalizer(total, row);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        store(p.out + out_row * p.out_stride + (pass * WARP + lane) * 4, scaled(normalizer, out[pass]));
    }
    if (lane == 0) p.lse[out_row] = total.natural_lse();
}

#define ENTRY(T)                                               \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) \
        mla_combine_##T(const SplitParams<T> p) { mla_combine(p); }
FOR_HALF_TYPES(ENTRY)
