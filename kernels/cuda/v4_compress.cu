// v4/compress: pools each completed block of tokens into a compressed KV entry. A ring buffer keeps the tokens that
// later calls need.
//
//   Bytes     8 * projected width per token, and a KV entry per block. The position embedding stays in L2.
//   FLOPs     About 8 per pooled token and channel.
//   Limit     Memory.
//   Schedule  `v4_compress` has a thread block for each token, which exits unless that token completes a block. A
//             thread takes 4 channels of every fourth pooled token, from the inputs or else from the ring buffer, under
//             an online softmax. The four sets of threads then merge, and the first applies the norm and RoPE.
//             `v4_keep` runs afterwards, so the ring buffer can be updated in place.

#include "online_softmax.cuh"
#include "rings.cuh"
#include "rope.cuh"

constexpr int MAX_WIDTH = 512;
constexpr int SETS = 4;
constexpr int KEEP_THREADS = 256;
static_assert(SETS == 4, "`width` threads of 4 channels each make four sets");
static_assert(is_whole_warps(MAX_WIDTH), "the block has a thread for each channel, and reduces over whole warps");
static_assert(ROPE_DIM == 2 * 8 * 4, "the half-split layout pairs threads that are 8 lanes apart");

template <class T> struct Params {
    Tokens tokens;
    const float* rings;
    const float* ape;      // [ratio, projected]
    const T* norm_weight;  // [width]
    const u64* inv_freq;   // [32], as for rope/append
    T* entries;            // [tokens, width]
    u64 interleaved;
    u32 ratio, width;
    float mscale, epsilon;
};

// For each of four channels, an online softmax in base e over the tokens so far, and their weighted sum.
struct Pool {
    Floats<4> max = {{NO_LOGIT, NO_LOGIT, NO_LOGIT, NO_LOGIT}}, sum = {}, weighted = {};

    DEVICE void add(const Pool& other) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float smaller = exp2_approx(-fabsf(other.max[i] - max[i]) * LOG2_E);
            const bool rises = other.max[i] > max[i];
            const float rescale = rises ? smaller : 1.0f, weight = rises ? 1.0f : smaller;
            sum[i] = fmaf(sum[i], rescale, other.sum[i] * weight);
            weighted[i] = fmaf(weighted[i], rescale, other.weighted[i] * weight);
            max[i] = fmaxf(max[i], other.max[i]);
        }
    }
};

// The block has `width` threads.
template <class T> DEVICE void v4_compress(const Params<T>& p) {
    __shared__ __align__(16) float s_pools[SETS - 1][3][MAX_WIDTH];
    const Tokens& tokens = p.tokens;
    const u32 token = blockIdx.x;
    // Most thread blocks exit here, so only one thread reads the position.
    if (!__syncthreads_or(threadIdx.x == 0 && u32(tokens.positions[token] + 1) % p.ratio == 0)) return;
    const u32 position = tokens.positions[token], sequence = tokens.sequences[token];
    const u32 pooled = min(u32(tokens.ring_slots), position + 1);
    u32 new_tokens = 0;  // those that are among this call's inputs
#pragma unroll 1
    for (u32 back = lane_index(); back < min(pooled, token + 1); back += WARP) {
        new_tokens += tokens.sequences[token - back] == sequence;
    }
    new_tokens = __reduce_add_sync(FULL_MASK, new_tokens);
    const u32 set = threadIdx.x / (p.width / 4), channel = threadIdx.x % (p.width / 4) * 4;

    // Where blocks overlap, a block gives its second halves to its own entry and its first halves to the next.
    Pool pool;
#pragma unroll 2
    for (u32 back = set; back < pooled; back += SETS) {
        const u32 column = channel + (back < p.ratio ? tokens.projected - p.width : 0);
        const bool is_new = back < new_tokens;
        const u64 offset = u64(token - back) * tokens.projected + column;
        const float* g_kept = p.rings + tokens.in_ring(sequence, position - back) + column;
        Floats<4> logits = load<4>(is_new ? tokens.gates + offset : g_kept + tokens.projected);
        add_scaled(logits, 1.0f, load<4>(p.ape + (position - back) % p.ratio * tokens.projected + column));
        pool.add({logits, {{1.0f, 1.0f, 1.0f, 1.0f}}, load<4>(is_new ? tokens.values + offset : g_kept)});
    }
    if (set > 0) {
        store(&s_pools[set - 1][0][channel], pool.max);
        store(&s_pools[set - 1][1][channel], pool.sum);
        store(&s_pools[set - 1][2][channel], pool.weighted);
    }
    __syncthreads();
    Floats<4> x = {};
    if (set == 0) {
#pragma unroll 1
        for (const auto& other : s_pools) {
            pool.add({load<4>(other[0] + channel), load<4>(other[1] + channel), load<4>(other[2] + channel)});
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = pool.weighted[i] / pool.sum[i];
    }
    const float factor = inverse_rms(block_reduce_sum(dot(x, x, 0.0f)), p.width, p.epsilon);
    if (set > 0) return;

    x = normalized(x, factor, load<4>(p.norm_weight + channel));
    const bool is_rotated = channel >= p.width - ROPE_DIM;
    const u32 rope_lane = channel % ROPE_DIM / 4;
    // In the half-split (NeoX) layout a thread gets two whole pairs by swapping with the thread 32 channels away.
    const u32 first_pair = p.interleaved ? 2 * rope_lane : rope_lane % 8 * 4 + rope_lane / 8 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const float2 cos_sin = is_rotated ? rope_cos_sin(position + 1 - p.ratio, p.inv_freq[first_pair + i], p.mscale)
                                          : float2{1.0f, 0.0f};
        if (!p.interleaved) {
            transpose_pair(x[i], x[2 + i], 8);
            if (is_rotated) rotate(x[i], x[2 + i], cos_sin.x, cos_sin.y);
            transpose_pair(x[i], x[2 + i], 8);
        } else if (is_rotated) {
            rotate(x[2 * i], x[2 * i + 1], cos_sin.x, cos_sin.y);
        }
    }
    store(p.entries + u64(token) * p.width + channel, x);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_WIDTH) v4_compress_##T(const Params<T> p) { v4_compress(p); }
FOR_ALL_TYPES(ENTRY)

struct KeepParams {
    Tokens tokens;
    float* rings;
};

// A block for each token, which stops if a later token of its sequence takes the same slot.
extern "C" __global__ void __launch_bounds__(KEEP_THREADS) v4_keep(const KeepParams p) {
    const Tokens& tokens = p.tokens;
    const u64 token = blockIdx.x, successor = token + tokens.ring_slots;
    const bool checks = threadIdx.x == 0 && successor < tokens.count;
    if (__syncthreads_or(checks && tokens.sequences[successor] == tokens.sequences[token])) return;
    float* const g_kept = p.rings + tokens.in_ring(tokens.sequences[token], tokens.positions[token]);
#pragma unroll 1
    for (u32 column = threadIdx.x * 4; column < tokens.projected; column += blockDim.x * 4) {
        store(g_kept + column, load<4>(tokens.values + token * tokens.projected + column));
        store(g_kept + tokens.projected + column, load<4>(tokens.gates + token * tokens.projected + column));
    }
}
