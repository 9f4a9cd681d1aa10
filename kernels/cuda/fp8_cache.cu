// fp8/cache: quantises KV entries and writes them into an FP8 KV cache of any of the four layouts.
//
//   Bytes     An element per channel, and 132 to 656 per entry.
//   FLOPs     About 20 per channel.
//   Limit     Memory; launch latency for a few tokens.
//   Schedule  Eight lanes take a tile of 128 channels of one token. Each half of a tile is either quantised or kept in
//             bfloat16. The layouts differ only in the offsets that the launcher passes.

#include "quantize.cuh"

constexpr int THREADS = 256;
constexpr float FLOOR = 1e-4f;
static_assert(is_whole_warps(THREADS), "every lane joins the amax shuffles");

template <class T> struct Params {
    const T* entries;   // [tokens, width]
    const i64* slots;   // [tokens]
    char* cache;
    u64 entries_stride, page_bytes;
    u32 tokens, width, log2_page_size;
    u32 codes;          // the leading channels that are quantised
    u32 group;          // channels to a scale: 128 in float32, 64 in ue8m0, or 0 for `scale` alone
    u32 entry_bytes;    // from one entry's codes to the next's
    u32 rope_offset;    // of the bfloat16 channels in an entry
    u32 scales_offset;  // of the first entry's scales in a page
    u32 scales_bytes;   // from one entry's scales to the next's
    u32 power_of_two;
    float scale;
    u32 tiles;          // 1x128 tiles in a KV entry
};

template <class T> DEVICE void fp8_cache(const Params<T>& p) {
    const u32 index = blockIdx.x * (THREADS / TILE_LANES) + threadIdx.x / TILE_LANES;
    const u32 tile_lane = threadIdx.x % TILE_LANES;
    const u32 token = index / p.tiles, tile = index % p.tiles;
    const i64 slot = token < p.tokens ? p.slots[token] : -1;
    const u32 width = slot < 0 ? 0 : p.width, codes = min(width, p.codes);
    const u32 offset = slot & ((1u << p.log2_page_size) - 1);
    char* const g_page = p.cache + (slot >> p.log2_page_size) * p.page_bytes;
    char* const g_entry = g_page + offset * p.entry_bytes;
    char* const g_scales = g_page + p.scales_offset + offset * p.scales_bytes;

    Floats<8> x[2] = {};
    float amax[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 channel = tile * TILE + half * HALF_TILE + tile_lane * 8;
        if (channel < width) x[half] = load<8>(p.entries + token * p.entries_stride + channel);
        if (channel >= codes && channel < width) {
            store(reinterpret_cast<bf16*>(g_entry + p.rope_offset) + (channel - codes), x[half]);
        }
        amax[half] = abs_max(x[half], FLOOR);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float own = p.group == TILE ? fmaxf(amax[0], amax[1]) : amax[half];
        const float scale = p.group ? group_scale(own, p.power_of_two) : p.scale;
        x[half] = quantized(x[half], scale);
        if (tile_lane != 0 || tile * TILE + half * HALF_TILE >= codes) continue;
        if (p.group == HALF_TILE) g_scales[2 * tile + half] = __float_as_uint(scale) >> 23;
        if (p.group == TILE && half == 0) reinterpret_cast<float*>(g_scales)[tile] = scale;
    }
    store_codes(g_entry + tile * TILE, x, int(codes) - int(tile * TILE));
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) fp8_cache_##T(const Params<T> p) { fp8_cache(p); }
FOR_ALL_TYPES(ENTRY)
