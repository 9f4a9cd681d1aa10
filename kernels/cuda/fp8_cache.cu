// fp8/cache: writes entries into an FP8 cache of any of the four layouts.
//
//   Bytes     An element per channel, and 132 to 656 per entry.
//   FLOPs     About 20 per channel.
//   Limit     Memory; launch latency for a few tokens.
//   Schedule  Eight lanes take a run of 128 channels of one token. Each half of a run is either quantised or kept
//             in bfloat16, and the layout is only a set of offsets.

#include "quantize.cuh"

constexpr int THREADS = 256;
constexpr float FLOOR = 1e-4f;

template <class T> struct Params {
    const T* entries;  // [tokens, width]
    const i64* slots;  // [tokens]
    char* cache;
    u64 entries_stride, page_bytes;
    u32 tokens, width, log2_page_size;
    u32 codes;          // the leading channels that are quantised
    u32 group;          // channels to a scale: 128 in float32, 64 in ue8m0, or 0 for `scale` alone
    u32 entry_bytes;    // from one entry's codes to the next's
    u32 kept_offset;    // of the bfloat16 channels in an entry
    u32 scales_offset;  // of the first entry's scales in a page
    u32 scales_bytes;   // from one entry's scales to the next's
    u32 power_of_two;
    float scale;
    u32 runs;           // in an entry
};

template <class T> DEVICE void fp8_cache(const Params<T>& p) {
    const u32 team = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    const u32 token = team / p.runs, run = team % p.runs;
    const i64 slot = token < p.tokens ? p.slots[token] : -1;
    const u32 width = slot < 0 ? 0 : p.width, codes = min(width, p.codes);
    const u32 offset = slot & ((1u << p.log2_page_size) - 1);
    char* const g_page = p.cache + (slot >> p.log2_page_size) * p.page_bytes;
    char* const g_entry = g_page + offset * p.entry_bytes;
    char* const g_scales = g_page + p.scales_offset + offset * p.scales_bytes;

    Floats<8> x[2] = {};
    float largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 channel = run * RUN + half * HALF_RUN + member * 8;
        if (channel < width) x[half] = load<8>(p.entries + token * p.entries_stride + channel);
        if (channel >= codes && channel < width) {
            store(reinterpret_cast<bf16*>(g_entry + p.kept_offset) + (channel - codes), x[half]);
        }
        largest[half] = largest_magnitude(x[half], FLOOR);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float own = p.group == RUN ? fmaxf(largest[0], largest[1]) : largest[half];
        const float scale = p.group ? group_scale(own, p.power_of_two) : p.scale;
        x[half] = quantized(x[half], scale);
        if (member != 0 || run * RUN + half * HALF_RUN >= codes) continue;
        if (p.group == HALF_RUN) g_scales[2 * run + half] = __float_as_uint(scale) >> 23;
        if (p.group == RUN && half == 0) reinterpret_cast<float*>(g_scales)[run] = scale;
    }
    store_codes(g_entry + run * RUN, x, int(codes) - int(run * RUN));
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) fp8_cache_##T(const Params<T> p) { fp8_cache(p); }
FOR_ALL_TYPES(ENTRY)
