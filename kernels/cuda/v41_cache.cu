// v41/cache: quantises KV entries or indexer keys, and writes them into one of V4.1's three caches.
//
//   Bytes     An element per channel, and 528, 288 or 68 per entry.
//   FLOPs     About 20 per channel.
//   Limit     Memory; launch latency for a few tokens.
//   Schedule  A lane takes 8 channels of each half of an entry. An entry's lanes assemble its codes and scales in
//             shared memory, and then store them 16 bytes at a time.

#include "narrow_floats.cuh"

constexpr int THREADS = 256;

template <class T> struct Params {
    const T* entries;  // [tokens, WIDTH]
    const i64* slots;  // [tokens]
    char* cache;
    u64 entries_stride;
    u32 tokens, log2_page_size;
};

struct Scale {
    float value;
    char code;
};

DEVICE Scale power_of_two_scale(float least) {
    const float scale = next_power_of_two(least);
    return {scale, char(__float_as_uint(scale) >> 23)};
}

struct Fp8Codes {
    static constexpr int BITS = 8;

    DEVICE static void put(char* s_codes, Floats<8> x) {
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = round_e4m3(x[i]);
        store_words(s_codes, e4m3_codes(x));
    }
};

struct Fp4Codes {
    static constexpr int BITS = 4;

    DEVICE static void put(char* s_codes, Floats<8> x) {
        u32 codes = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            // This factor leaves e2m1's fields at the low end of float32's exponent, for a subnormal too.
            const u32 moved = __float_as_uint(round_e2m1(x[i]) * 0x1p-126f);
            codes |= (moved >> 28 & 8 | moved >> 22 & 7) << 4 * i;
        }
        *reinterpret_cast<u32*>(s_codes) = codes;
    }
};

// In the two KV layouts an entry's scales follow its codes. The indexer's follow the codes of its whole page.
struct Fp8Entry : Fp8Codes {
    static constexpr int WIDTH = 512, GROUP = 32;
    static constexpr bool HAS_SCALES_APART = false;
    DEVICE static Scale scale(float amax) { return power_of_two_scale(fmaxf(amax, 1e-4f) * (1.0f / E4M3_MAX)); }
};

struct Fp4Entry : Fp4Codes {
    static constexpr int WIDTH = 512, GROUP = 16;
    static constexpr bool HAS_SCALES_APART = false;
    DEVICE static Scale scale(float amax) {
        const float scale = round_e4m3(fmaxf(amax / 6.0f, 0x1p-9f));
        return {scale, char(e4m3_codes({{scale}}).words[0])};
    }
};

struct IndexerKey : Fp4Codes {
    static constexpr int WIDTH = 128, GROUP = 32;
    static constexpr bool HAS_SCALES_APART = true;
    DEVICE static Scale scale(float amax) { return power_of_two_scale(fmaxf(amax * (1.0f / 6.0f), 0x1p-126f)); }
};

template <class T, class Layout> DEVICE void v41_cache(const Params<T>& p) {
    constexpr int LANES = Layout::WIDTH / 16, GROUP_LANES = Layout::GROUP / 8;
    constexpr int CODES = Layout::WIDTH * Layout::BITS / 8, SCALES = Layout::WIDTH / Layout::GROUP;
    constexpr int ENTRY_BYTES = Layout::HAS_SCALES_APART ? CODES : CODES + SCALES;
    static_assert(WARP % LANES == 0 && ENTRY_BYTES % 16 == 0, "an entry belongs to one warp, and is whole vectors");
    // Rows of whole sectors put the entries of one warp in different banks.
    __shared__ __align__(16) char s_entries[THREADS / LANES][(CODES + SCALES + 31) / 32 * 32];
    char* const s_entry = s_entries[threadIdx.x / LANES];
    const u32 lane = threadIdx.x % LANES;
    const u64 token = u64(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
    const i64 slot = token < p.tokens ? p.slots[token] : -1;

    Floats<8> halves[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        if (slot >= 0) halves[half] = load<8>(p.entries + token * p.entries_stride + (half * LANES + lane) * 8);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 vector = half * LANES + lane;
        const Scale scale = Layout::scale(warp_reduce_max<GROUP_LANES>(abs_max(halves[half], 0.0f)));
#pragma unroll
        for (int i = 0; i < 8; ++i) halves[half][i] /= scale.value;
        Layout::put(s_entry + vector * Layout::BITS, halves[half]);
        if (lane % GROUP_LANES == 0) s_entry[CODES + vector / GROUP_LANES] = scale.code;
    }
    __syncwarp();
    if (slot < 0) return;

    const u32 page_size = 1u << p.log2_page_size, offset = slot & (page_size - 1);
    char* const g_page = p.cache + (slot - offset) * (CODES + SCALES);
#pragma unroll
    for (int first = 0; first < ENTRY_BYTES; first += 16 * LANES) {
        const u32 byte = first + 16 * lane;
        if (byte < ENTRY_BYTES) store_words(g_page + offset * ENTRY_BYTES + byte, load_words<4>(s_entry + byte));
    }
    if constexpr (Layout::HAS_SCALES_APART) {
        static_assert(SCALES == sizeof(u32), "one word holds a key's scales");
        u32* const g_scales = reinterpret_cast<u32*>(g_page + page_size * CODES);
        if (lane == 0) g_scales[offset] = *reinterpret_cast<u32*>(s_entry + CODES);
    }
}

#define ENTRY(NAME, LAYOUT, T)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS) v41_cache_##NAME##_##T(const Params<T> p) { \
        v41_cache<T, LAYOUT>(p);                                                                      \
    }
#define ENTRIES(T) ENTRY(fp8, Fp8Entry, T) ENTRY(fp4, Fp4Entry, T) ENTRY(indexer, IndexerKey, T)
FOR_ALL_TYPES(ENTRIES)
