// The combine step of split-KV attention: merges the partial results of the parts that shared a sequence.
//
//   Bytes     2056 per row and part, and 1028 per row.
//   FLOPs     1024 per row and part.
//   Limit     L2, where the parts have just left their results.
//   Schedule  A warp per row adds the parts in order. If rows are few, each has many parts, so four warps divide its
//             channels and load more parts at once. A sequence that was not split has already been written.

#include "split_attention.cuh"

constexpr int WARPS = 4;
constexpr int ROW_PASSES = V_HEAD_DIM / (4 * WARP);
// The float4 vectors that a lane has in flight.
constexpr int LOADS = 8;
static_assert(V_HEAD_DIM % (4 * WARP) == 0, "every lane takes the same number of float4 vectors of a row");

template <int PASSES, class T> DEVICE void mla_combine(const SplitParams<T>& p) {
    constexpr int BATCH = LOADS / PASSES;
    const u32 first_channel = (blockIdx.z * WARP + lane_index()) * 4;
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
#pragma unroll 1
    for (u32 first = parts.first; first <= parts.last; first += BATCH) {
        Softmax own[BATCH];
        Floats<4> vectors[BATCH][PASSES] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (first + i > parts.last) continue;
            own[i] = p.part_softmax[part_row(first + i)];
            const float* g_own = p.part_out + part_row(first + i) * V_HEAD_DIM + first_channel;
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) vectors[i][pass] = load<4>(g_own + pass * WARP * 4);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const float weight = exp2_approx(own[i].max - total.max);
            total.sum = fmaf(weight, own[i].sum, total.sum);
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) add_scaled(out[pass], weight, vectors[i][pass]);
        }
    }
    const u64 out_row = u64(sequence) * p.rows + row;
    const float normalizer = p.normalizer(total, row);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        store(p.out + out_row * p.out_stride + first_channel + pass * WARP * 4, scaled(normalizer, out[pass]));
    }
    if (first_channel == 0) p.lse[out_row] = total.natural_lse();
}

#define ENTRY(T)                                                                                         \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) mla_combine_##T(const SplitParams<T> p) { \
        if (gridDim.z == ROW_PASSES) mla_combine<1>(p);                                                  \
        else mla_combine<ROW_PASSES>(p);                                                                 \
    }
FOR_HALF_TYPES(ENTRY)
