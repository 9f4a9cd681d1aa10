// v41/compress: normalises each token, or pools each completed pair of tokens and normalises that.
//
//   Bytes     4 * width per token at ratio 1 and 8 * width at ratio 2, and a KV entry per block.
//   FLOPs     About 6 per token and channel.
//   Limit     Memory.
//   Schedule  A thread block for each token, which exits unless that token completes a block. A thread takes 4
//             channels. At ratio 2, `v4_keep` then updates the ring buffer.

#include "rings.cuh"

constexpr int MAX_WIDTH = 512;

template <class T> struct Params {
    Tokens tokens;         // at ratio 1, it has only values
    const float* rings;    // null at ratio 1
    const T* norm_weight;  // [width]
    T* entries;            // [tokens, width]
    float epsilon;
    u32 padding;
};

template <class T> DEVICE void v41_compress(const Params<T>& p) {
    __shared__ __align__(16) float s_entry[MAX_WIDTH];
    const Tokens& tokens = p.tokens;
    const u32 width = tokens.projected, channel = threadIdx.x * 4;
    const u64 token = blockIdx.x, own = token * width + channel;
    if (p.rings && !__syncthreads_or(threadIdx.x == 0 && tokens.positions[token] % 2 == 1)) return;
    Floats<4> x = load<4>(tokens.values + own);
    if (p.rings) {
        const u32 sequence = tokens.sequences[token];
        const bool is_new = token > 0 && tokens.sequences[token - 1] == sequence;
        const float* const g_kept = p.rings + tokens.in_ring(sequence, 0) + channel;
        const Floats<4> earlier = load<4>(is_new ? tokens.values + (own - width) : g_kept);
        const Floats<4> earlier_gates = load<4>(is_new ? tokens.gates + (own - width) : g_kept + width);
        const Floats<4> gates = load<4>(tokens.gates + own);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float lead = gates[i] - earlier_gates[i];
            x[i] = fmaf(sigmoid(lead), x[i], sigmoid(-lead) * earlier[i]);
        }
    }
    // The reduction's barrier also hands the values over to the threads that store 16 bytes each.
    store(s_entry + channel, x);
    const float factor = inverse_rms(block_reduce_sum(dot(x, x, 0.0f)), width, p.epsilon);
    constexpr int N = VECTOR<T>;
    const u32 first = threadIdx.x * N;
    if (first >= width) return;
    // Each half of a quarter warp reads its two vectors in another order, so that no two lanes meet in a bank.
    Floats<N> entry;
    const bool is_swapped = N == 8 && threadIdx.x / 4 % 2;
    const Floats<4> one = load<4>(s_entry + first + 4 * is_swapped);
    const Floats<4> other = N == 8 ? load<4>(s_entry + first + 4 * !is_swapped) : one;
#pragma unroll
    for (int i = 0; i < N; ++i) entry[i] = (i < 4) != is_swapped ? one[i % 4] : other[i % 4];
    store(p.entries + token * width + first, normalized(entry, factor, load<N>(p.norm_weight + first)));
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_WIDTH / 4) v41_compress_##T(const Params<T> p) { v41_compress(p); }
FOR_ALL_TYPES(ENTRY)
