// engram/hash: the rows of Engram's table that each token looks up.
//
//   Bytes     4 per token and 4 per row. The classes and the constants stay in L2.
//   FLOPs     A 64-bit product for each token of the n-gram, and a 64-bit remainder, per row.
//   Limit     Launch latency; the remainders for a long prefill.
//   Schedule  A warp takes a token, and each lane one of its rows.

#include "common.cuh"

constexpr int WARPS = 8;

struct Params {
    const int* token_ids;    // [tokens]
    const int* starts;       // [batch + 1]
    const int* history;      // [batch, ngram - 1]: the latest first, and -1 before a sequence's start
    const int* classes;      // [vocabulary]
    const u64* multipliers;  // [ngram]
    const i64* primes;       // [ngram - 1, heads]
    int* rows;               // [tokens, (ngram - 1) * heads]
    u32 tokens, batch, ngram, heads;
    int pad_token, image_token;
};

extern "C" __global__ void __launch_bounds__(WARPS * WARP) engram_hash(const Params p) {
    const u32 token = blockIdx.x * WARPS + warp_index(), lane = lane_index(), lookups = (p.ngram - 1) * p.heads;
    if (token >= p.tokens) return;
    // The last sequence that starts at or before the token. Earlier ones with the same start are empty.
    u32 sequence = 0;
    for (u32 end = p.batch; end - sequence > 1;) {
        const u32 middle = (sequence + end) / 2;
        if (p.starts[middle] <= token) sequence = middle;
        else end = middle;
    }
    const u32 known = token - p.starts[sequence];

    // Lane s takes the token s places back. A lane that pads makes all later ones pad.
    const int* const g_history = p.history + u64(sequence) * (p.ngram - 1);
    const int id = lane >= p.ngram ? -1 : lane <= known ? p.token_ids[token - lane] : g_history[lane - known - 1];
    const u32 ends = __ballot_sync(FULL_MASK, id < 0 || id == p.image_token);
    const bool pads = ends << (WARP - 1 - lane);
    const u64 term = lane < p.ngram ? p.classes[pads ? p.pad_token : id] * p.multipliers[lane] : 0;

    u64 hash = 0;
#pragma unroll 1
    for (u32 back = 0; back < p.ngram; ++back) {
        const u64 other = __shfl_sync(FULL_MASK, term, back);
        if (back <= lane / p.heads + 1) hash ^= other;
    }
    const u32 prime = lane < lookups ? p.primes[lane] : 0, offset = warp_inclusive_sum(prime) - prime;
    if (lane < lookups) p.rows[u64(token) * lookups + lane] = offset + hash % prime;
}
