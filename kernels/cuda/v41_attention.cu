// v41/attention: one softmax over the sliding window's FP8 entries, compressed entries in FP8 or FP4, and a sink.
//
//   Bytes     An index and a KV entry per listed key: 4 + 528, or 4 + 288 in FP4. 2052 per head.
//   FLOPs     2 * (512 + 512) per head and key, and about 4 per channel to dequantise a key.
//   Limit     Memory up to about 16 heads, and then the tensor cores.
//   Schedule  That of v4/attention. One tile may hold both formats, so each staged entry says which it has.

#include "latent_attention.cuh"

struct TypedSlot : Slot {
    bool is_fp4;
};

struct TypedKeys : ListedKeys {
    u32 second_is_fp4, padding;

    struct Locator {
        const TypedKeys& keys;
        const u32 token, end_key;
        const ListedKeys::Locator lists{keys, token, end_key};

        DEVICE int look_up(u32 key) const { return lists.look_up(key); }
        DEVICE TypedSlot slot_of(u32 key, i64 slot) const {
            return {lists.slot_of(key, slot), keys.second_is_fp4 && key >= lists.leading};
        }
    };
};

// 512 e4m3 values and 16 ue8m0 scales, or 512 e2m1 values and 32 e4m3 scales.
struct PackedV41 {
    static constexpr int WIDTH = 512, FP8_BYTES = 528, FP4_BYTES = 288;
    static constexpr bool IS_FP8 = true;
    // A flag follows the longer format. Its place moves with the entry, so that a warp's four lie in four banks.
    static_assert(FP8_BYTES + 4 * sizeof(u32) <= STAGED_BYTES, "the flag must fit the staging row");

    DEVICE static u32 flag_offset() { return FP8_BYTES + lane_index() / 8 * sizeof(u32); }
    // Entries two apart start in the same bank, and each reads 32 bytes of FP4 codes at a time.
    DEVICE static u32 fp4_offset() { return lane_index() / 16 * 32; }

    DEVICE static void stage(u32 s_entry, TypedSlot at) {
        const char* const g_entry = at.cache + at.slot * (at.is_fp4 ? FP4_BYTES : FP8_BYTES);
        if (at.is_fp4) stage_chunks<FP4_BYTES / 16>(s_entry + fp4_offset(), g_entry, at.slot >= 0);
        else stage_chunks<FP8_BYTES / 16>(s_entry, g_entry, at.slot >= 0, reinterpret_cast<u64>(g_entry) / 16 % 2);
        if (threadIdx.x % 8 == 0) *static_cast<u32*>(__cvta_shared_to_generic(s_entry + flag_offset())) = at.is_fp4;
    }
};

template <> struct Staged<PackedV41> {
    static constexpr int GROUPS = PackedV41::WIDTH / 64;

    template <class T, class Put> DEVICE static void dequantize(const char* s_entry, Put put) {
        const u32 lane = threadIdx.x % 8;
        if (!*reinterpret_cast<const u32*>(s_entry + PackedV41::flag_offset())) {
            const Words<4> exponents = load_words<4>(s_entry + PackedV41::WIDTH);
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) {
                const u32 exponent = exponents.words[group / 2] >> (group % 2 * 2 + lane / 4) * 8 & 0xff;
                put(group, dequantize_codes<T>(own_codes(s_entry + group * 64), __uint_as_float(exponent << 23)));
            }
            return;
        }
        const u32* const s_words = reinterpret_cast<const u32*>(s_entry + PackedV41::fp4_offset());
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const u32 codes = s_words[group * 8 + lane], scale_code = s_words[GROUPS * 8 + group] >> lane / 2 * 8;
            const Words<4> wide = {{widen_e2m1(codes, 0), widen_e2m1(codes, 1),
                                    widen_e2m1(codes, 2), widen_e2m1(codes, 3)}};
            const float scale = unpack_pair<fp16>(widen_e4m3<fp16>(scale_code, 0)).x;
            put(group, as_words<T>(scaled(scale, as_floats<bf16>(wide))));
        }
    }
};

#define ENTRIES(T) ATTENTION_ENTRIES(v41_attention, T, PackedV41, TypedKeys)
FOR_HALF_TYPES(ENTRIES)
