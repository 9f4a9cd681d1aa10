// engram/lookup: gathers rows of an FP8 table, and dequantises them.
//
//   Bytes     A code and an element per channel, and 4 + width / 32 per row.
//   FLOPs     About 3 per channel.
//   Limit     Memory; its latency for a few tokens.
//   Schedule  Two lanes take the 32 channels of one scale. Each loads 16 codes, and they swap so that each store is a
//             whole sector.

#include "narrow_floats.cuh"

constexpr int THREADS = 256;
constexpr int GROUP = 32;

template <class T> struct Params {
    const char* table;            // e4m3 [table_rows, width]
    const unsigned char* scales;  // ue8m0 [table_rows, width / 32]
    const int* rows;              // [count]
    T* out;                       // [count, width]
    u64 count;
    u32 groups;                   // width / 32
    u32 first_row, table_rows, padding;
};

template <class T> DEVICE void engram_lookup(const Params<T>& p) {
    const u64 group = (u64(blockIdx.x) * THREADS + threadIdx.x) / 2, lookup = group / p.groups;
    const bool exists = lookup < p.count;  // lanes past the last row still join the shuffles
    const u32 row = exists ? p.rows[lookup] - p.first_row : p.table_rows, half = threadIdx.x % 2;
    Words<4> codes = {};
    float scale = 0.0f;
    if (row < p.table_rows) {
        const u64 source = u64(row) * p.groups + (group - lookup * p.groups);
        codes = load_words<4>(p.table + source * GROUP + half * 16);
        scale = __uint_as_float(u32(p.scales[source]) << 23);
    }
    transpose_pair(codes.words[0], codes.words[2], 1);
    transpose_pair(codes.words[1], codes.words[3], 1);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
        const Words<4> wide = widen_e4m3x8<fp16>(codes.words[2 * part], codes.words[2 * part + 1]);
        const Floats<8> x = unpack(Packed<fp16, 8>{{wide.words[0], wide.words[1], wide.words[2], wide.words[3]}});
        if (exists) store(p.out + group * GROUP + part * 16 + half * 8, scaled(scale, x));
    }
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) engram_lookup_##T(const Params<T> p) { engram_lookup(p); }
FOR_ALL_TYPES(ENTRY)
