// The formats of a KV cache entry. An FP8 entry is staged in shared memory unchanged, and eight threads then dequantise
// it, 64 channels at a time.
#pragma once

#include "kv_indexing.cuh"
#include "narrow_floats.cuh"
#include "swizzle.cuh"

// The stride of staged entries.
constexpr int STAGED_BYTES = 704;
static_assert(STAGED_BYTES % 128 == 64, "64 bytes of two neighbouring entries must cover all 32 banks");

// KV entries in the same type as the queries.
template <int CHANNELS> struct Plain {
    static constexpr int WIDTH = CHANNELS;
    static constexpr bool IS_FP8 = false;
};

// Copies CHUNKS chunks of 16 bytes. `skew` is 1 for an entry that starts in the middle of a sector.
template <int CHUNKS> DEVICE void stage_chunks(u32 s_entry, const char* g_entry, bool present, u32 skew = 0) {
    static_assert(CHUNKS * 16 <= STAGED_BYTES, "a KV entry must fit its staging row");
#pragma unroll
    for (int first = 0; first < CHUNKS; first += 8) {
        const u32 chunk = first + threadIdx.x % 8 - skew;
        if (chunk < CHUNKS) copy_async(s_entry + chunk * 16, g_entry + chunk * 16, present ? 16 : 0);
    }
}

// Converts this thread's 8 of the 64 e4m3 values at `s_codes`.
template <class T> DEVICE Words<4> convert_codes(const char* s_codes) {
    const Words<2> codes = load_words<2>(s_codes + threadIdx.x % 8 * 8);
    return widen_e4m3x8<T>(codes.words[0], codes.words[1]);
}

template <class T> DEVICE Words<4> as_words(const Floats<8>& x) {
    const Packed<T, 8> packed = pack<T>(x);
    return {{packed.words[0], packed.words[1], packed.words[2], packed.words[3]}};
}

template <class T> DEVICE Words<4> dequantize_codes(const char* s_codes, float scale) {
    const Words<4> exact = convert_codes<fp16>(s_codes);
    const Packed<fp16, 8> values = {{exact.words[0], exact.words[1], exact.words[2], exact.words[3]}};
    return as_words<T>(scaled(scale, unpack(values)));
}

template <class T> DEVICE Words<4> convert_rope(const char* s_rope) {
    if constexpr (MANTISSA_BITS<T> == MANTISSA_BITS<bf16>) return load_words<4>(s_rope + threadIdx.x % 8 * 16);
    else return as_words<T>(load<8>(reinterpret_cast<const bf16*>(s_rope) + threadIdx.x % 8 * 8));
}

// 576 e4m3 values. The kernel folds the KV cache's one scale into the logits and the output.
struct E4m3 {
    static constexpr int WIDTH = 576;
    static constexpr bool IS_FP8 = true;
    static_assert(WIDTH % 64 == 0, "eight threads convert 64 channels at a time");

    DEVICE static void stage(u32 s_entry, Slot at) {
        stage_chunks<WIDTH / 16>(s_entry, at.cache + at.slot * WIDTH, at.slot >= 0);
    }
    template <class T, class Put> DEVICE static void dequantize(const char* s_entry, Put put) {
#pragma unroll
        for (int group = 0; group < WIDTH / 64; ++group) put(group, convert_codes<T>(s_entry + group * 64));
    }
};

// V3.2: 512 e4m3 values, 4 float32 scales, and 64 RoPE channels in bfloat16.
struct PackedV32 {
    static constexpr int WIDTH = 576, BYTES = 656;
    static constexpr bool IS_FP8 = true;
    static_assert(BYTES == 512 + 4 * sizeof(float) + (WIDTH - 512) * sizeof(bf16),
                  "the offsets below assume this layout");
    static_assert(BYTES % 16 == 0 && BYTES / 16 % 8 != 0, "a skewed copy needs whole chunks and an idle last thread");

    DEVICE static void stage(u32 s_entry, Slot at) {
        const char* g_entry = at.cache + at.slot * BYTES;
        stage_chunks<BYTES / 16>(s_entry, g_entry, at.slot >= 0, reinterpret_cast<u64>(g_entry) / 16 % 2);
    }
    template <class T, class Put> DEVICE static void dequantize(const char* s_entry, Put put) {
        const Floats<4> scales = load<4>(reinterpret_cast<const float*>(s_entry + 512));
#pragma unroll
        for (int group = 0; group < 8; ++group) {
            put(group, dequantize_codes<T>(s_entry + group * 64, scales[group / 2]));
        }
        put(8, convert_rope<T>(s_entry + 528));
    }
};

// V4: 448 e4m3 values, and 64 RoPE channels in bfloat16. Each entry's seven ue8m0 scales are at the end of its page.
struct PackedV4 {
    static constexpr int WIDTH = 512, BYTES = 576, SCALE_BYTES = 8;
    static constexpr bool IS_FP8 = true;
    static_assert(BYTES == 448 + (WIDTH - 448) * sizeof(bf16), "the offsets below assume this layout");
    static_assert(BYTES % 16 == 0 && BYTES + SCALE_BYTES <= STAGED_BYTES, "the scales are staged after whole chunks");

    DEVICE static void stage(u32 s_entry, Slot at) {
        const u32 page_size = 1u << at.log2_page_size, offset = at.slot & (page_size - 1);
        const u32 page_bytes = (page_size + ceil_div(page_size * SCALE_BYTES, BYTES)) * BYTES;
        const char* g_page = at.cache + (at.slot >> at.log2_page_size) * page_bytes;
        stage_chunks<BYTES / 16>(s_entry, g_page + offset * BYTES, at.slot >= 0);
        const char* g_scales = g_page + page_size * BYTES + offset * SCALE_BYTES;
        if (threadIdx.x % 8 == 0) copy_async<SCALE_BYTES>(s_entry + BYTES, g_scales, at.slot >= 0 ? SCALE_BYTES : 0);
    }
    template <class T, class Put> DEVICE static void dequantize(const char* s_entry, Put put) {
        const Words<2> exponents = load_words<2>(s_entry + BYTES);
#pragma unroll
        for (int group = 0; group < 7; ++group) {
            const float scale = __uint_as_float((exponents.words[group / 4] >> group % 4 * 8 & 0xff) << 23);
            put(group, dequantize_codes<T>(s_entry + group * 64, scale));
        }
        put(7, convert_rope<T>(s_entry + 448));
    }
};
