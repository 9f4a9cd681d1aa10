// The formats of a KV cache entry. An FP8 entry has CODE_GROUPS groups of 64 e4m3 values, and any other channels in
// bfloat16 at ROPE_OFFSET. On sm_80 it is staged in shared memory unchanged, and eight threads then dequantise it, a
// group at a time.
#pragma once

#include "kv_indexing.cuh"
#include "narrow_floats.cuh"
#include "swizzle.cuh"

// The stride of staged entries.
constexpr int STAGED_BYTES = 704;
static_assert(STAGED_BYTES % 128 == 64, "64 bytes of two neighbouring entries must cover all 32 banks");

// KV entries in the same type as the queries.
template <int CHANNELS> struct Plain {
    static constexpr int WIDTH = CHANNELS, BYTES = 2 * WIDTH;
    static constexpr bool IS_FP8 = false;

    DEVICE static const char* entry(Slot at) { return at.cache + at.slot * BYTES; }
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

// This thread's 8 of the 64 e4m3 values at `s_codes`.
DEVICE Words<2> own_codes(const char* s_codes) { return load_words<2>(s_codes + threadIdx.x % 8 * 8); }

template <class T> DEVICE Words<4> as_words(const Floats<8>& x) {
    const Packed<T, 8> packed = pack<T>(x);
    return {{packed.words[0], packed.words[1], packed.words[2], packed.words[3]}};
}

template <class T> DEVICE Floats<8> as_floats(Words<4> x) {
    return unpack(Packed<T, 8>{{x.words[0], x.words[1], x.words[2], x.words[3]}});
}

template <class T> DEVICE Words<4> dequantize_codes(Words<2> codes, float scale) {
    return as_words<T>(scaled(scale, as_floats<fp16>(widen_e4m3x8<fp16>(codes.words[0], codes.words[1]))));
}

template <class T> DEVICE Words<4> convert_rope(Words<4> rope) {
    if constexpr (MANTISSA_BITS<T> == MANTISSA_BITS<bf16>) return rope;
    else return as_words<T>(as_floats<bf16>(rope));
}

// 576 e4m3 values. The kernel folds the KV cache's one scale into the logits and the output.
struct E4m3 {
    static constexpr int WIDTH = 576, BYTES = 576, CODE_GROUPS = 9, ROPE_OFFSET = BYTES;
    static constexpr bool IS_FP8 = true;
    struct Scales {};

    DEVICE static const char* entry(Slot at) { return at.cache + at.slot * BYTES; }
    DEVICE static Scales scales(Slot) { return {}; }
    DEVICE static Scales staged_scales(const char*) { return {}; }
    DEVICE static void stage(u32 s_entry, Slot at) { stage_chunks<BYTES / 16>(s_entry, entry(at), at.slot >= 0); }
    template <class T> DEVICE static Words<4> convert(Words<2> codes, Scales, int) {
        return widen_e4m3x8<T>(codes.words[0], codes.words[1]);
    }
};

// V3.2: 512 e4m3 values, 4 float32 scales, and 64 RoPE channels in bfloat16.
struct PackedV32 {
    static constexpr int WIDTH = 576, BYTES = 656, CODE_GROUPS = 8, ROPE_OFFSET = 528;
    static constexpr bool IS_FP8 = true;
    using Scales = Floats<4>;
    static_assert(BYTES == ROPE_OFFSET + (WIDTH - 512) * sizeof(bf16), "the RoPE channels end the entry");
    static_assert(BYTES % 16 == 0 && BYTES / 16 % 8 != 0, "a skewed copy needs whole chunks and an idle last thread");

    DEVICE static const char* entry(Slot at) { return at.cache + at.slot * BYTES; }
    DEVICE static Scales scales(Slot at) { return staged_scales(entry(at)); }
    DEVICE static Scales staged_scales(const char* entry) {
        return load<4>(reinterpret_cast<const float*>(entry + 64 * CODE_GROUPS));
    }
    DEVICE static void stage(u32 s_entry, Slot at) {
        stage_chunks<BYTES / 16>(s_entry, entry(at), at.slot >= 0, reinterpret_cast<u64>(entry(at)) / 16 % 2);
    }
    template <class T> DEVICE static Words<4> convert(Words<2> codes, const Scales& scales, int group) {
        return dequantize_codes<T>(codes, scales[group / 2]);
    }
};

// V4: 448 e4m3 values, and 64 RoPE channels in bfloat16. Each entry's seven ue8m0 scales are at the end of its page.
struct PackedV4 {
    static constexpr int WIDTH = 512, BYTES = 576, CODE_GROUPS = 7, ROPE_OFFSET = 448;
    static constexpr bool IS_FP8 = true;
    using Scales = Words<2>;
    static_assert(BYTES == ROPE_OFFSET + (WIDTH - 448) * sizeof(bf16), "the RoPE channels end the entry");
    static_assert(BYTES % 16 == 0 && BYTES + sizeof(Scales) <= STAGED_BYTES, "the scales follow whole chunks");

    DEVICE static u32 offset(Slot at) { return at.slot & ((1u << at.log2_page_size) - 1); }
    DEVICE static const char* page(Slot at) {
        const u32 page_size = 1u << at.log2_page_size;
        const u32 page_bytes = (page_size + ceil_div(page_size * sizeof(Scales), BYTES)) * BYTES;
        return at.cache + (at.slot >> at.log2_page_size) * page_bytes;
    }
    DEVICE static const char* entry(Slot at) { return page(at) + offset(at) * BYTES; }
    DEVICE static const char* scales_address(Slot at) {
        return page(at) + (BYTES << at.log2_page_size) + offset(at) * sizeof(Scales);
    }
    DEVICE static Scales scales(Slot at) { return load_words<2>(scales_address(at)); }
    DEVICE static Scales staged_scales(const char* s_entry) { return load_words<2>(s_entry + BYTES); }
    DEVICE static void stage(u32 s_entry, Slot at) {
        stage_chunks<BYTES / 16>(s_entry, entry(at), at.slot >= 0);
        if (threadIdx.x % 8 != 0) return;
        copy_async<sizeof(Scales)>(s_entry + BYTES, scales_address(at), at.slot >= 0 ? sizeof(Scales) : 0);
    }
    template <class T> DEVICE static Words<4> convert(Words<2> codes, Scales exponents, int group) {
        return dequantize_codes<T>(codes, __uint_as_float((exponents.words[group / 4] >> group % 4 * 8 & 0xff) << 23));
    }
};

// Eight threads dequantise a staged entry. `put` receives each group's number and this thread's 8 values of it.
template <class Format> struct Staged {
    template <class T, class Put> DEVICE static void dequantize(const char* s_entry, Put put) {
        const auto scales = Format::staged_scales(s_entry);
#pragma unroll
        for (int group = 0; group < Format::CODE_GROUPS; ++group) {
            put(group, Format::template convert<T>(own_codes(s_entry + group * 64), scales, group));
        }
        if constexpr (Format::CODE_GROUPS * 64 < Format::WIDTH) {
            const char* const s_rope = s_entry + Format::ROPE_OFFSET + threadIdx.x % 8 * 16;
            put(Format::CODE_GROUPS, convert_rope<T>(load_words<4>(s_rope)));
        }
    }
};
