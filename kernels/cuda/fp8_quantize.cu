// fp8/quantize: e4m3 codes for activations, with a scale for each 128 channels.
//
//   Bytes     An element and a code per channel, and 4 per group.
//   FLOPs     About 20 per channel, most of them in an exact division and the rounding.
//   Limit     Memory.
//   Schedule  Eight lanes hold a group in registers, agree on its scale by shuffles, and store 16 codes each.

#include "quantize.cuh"

constexpr int THREADS = 256;
static_assert(is_whole_warps(THREADS), "every lane joins the amax shuffles");

template <class T> struct Params {
    const T* x;     // [groups, 128]
    float* scales;  // [groups]
    char* codes;    // [groups, 128]
    T* rounded;     // [groups, 128], or null
    u64 groups;
    float floor;
    u32 power_of_two;
};

template <class T> DEVICE void fp8_quantize(const Params<T>& p) {
    const u64 group = u64(blockIdx.x) * (THREADS / TILE_LANES) + threadIdx.x / TILE_LANES;
    const u64 first = group * TILE + threadIdx.x % TILE_LANES * 8;
    const bool exists = group < p.groups;  // lanes past the last group still join the shuffles
    Floats<8> x[2] = {};
    if (exists) x[0] = load<8>(p.x + first), x[1] = load<8>(p.x + first + HALF_TILE);

    const float scale = group_scale(abs_max(x[0], abs_max(x[1], p.floor)), p.power_of_two);
    const Floats<8> values[2] = {quantized(x[0], scale), quantized(x[1], scale)};
    store_codes(p.codes + group * TILE, values, exists ? TILE : 0);
    if (!exists) return;
    if (threadIdx.x % TILE_LANES == 0) p.scales[group] = scale;
    if (p.rounded) {
        store(p.rounded + first, scaled(scale, values[0]));
        store(p.rounded + first + HALF_TILE, scaled(scale, values[1]));
    }
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) fp8_quantize_##T(const Params<T> p) { fp8_quantize(p); }
FOR_ALL_TYPES(ENTRY)
