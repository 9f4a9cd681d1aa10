// v4/compress: pools each closed block of tokens into an entry, and keeps what later calls need in a ring.
//
//   Bytes     8 * projected width per token, and an entry per block. The table of positions stays in L2.
//   FLOPs     About 8 per member and channel.
//   Limit     Memory.
//   Schedule  `v4_compress` has a block for each token, which stops unless the token closes a block. A thread takes
//             4 channels and every fourth member, from the call or else from the ring, under an online softmax. The
//             four sets of threads then merge, and the first normalises and rotates. `v4_keep` runs afterwards, so
//             the ring may be updated in place.

#include "online_softmax.cuh"
#include "rotation.cuh"

constexpr int MAX_WIDTH = 512;
constexpr int SETS = 4;
constexpr int KEEP_THREADS = 256;

struct Tokens {
    const float* values;   // [tokens, projected]
    const float* gates;    // [tokens, projected]
    const i64* positions;  // [tokens]
    const int* sequences;  // [tokens]: the ring of each; a sequence's tokens are consecutive
    u32 count, projected;
    u64 ring_slots;        // a position's slot is its remainder by this

    // The offset of a position's values in rings [sequences, slots, 2, projected]. Its gates follow.
    DEVICE u64 in_ring(u32 sequence, u32 position) const {
        return (sequence * ring_slots + position % u32(ring_slots)) * 2 * projected;
    }
};

template <class T> struct Params {
    Tokens tokens;
    const float* rings;
    const float* ape;      // [ratio, projected]
    const T* norm_weight;  // [width]
    const u64* turns;      // [32], as for rope/append
    T* entries;            // [tokens, width]
    u64 interleaved;
    u32 ratio, width;
    float amplitude, epsilon;
};

// For each of four channels, a softmax over the members so far, in base e, and the sum of their weighted values.
struct Pool {
    Floats<4> max = {{NO_LOGIT, NO_LOGIT, NO_LOGIT, NO_LOGIT}}, sum = {}, weighted = {};

    DEVICE void add(const Pool& other) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float smaller = exp2_approx(-fabsf(other.max[i] - max[i]) * LOG2_E);
            const bool rises = other.max[i] > max[i];
            const float decay = rises ? smaller : 1.0f, weight = rises ? 1.0f : smaller;
            sum[i] = fmaf(sum[i], decay, other.sum[i] * weight);
            weighted[i] = fmaf(weighted[i], decay, other.weighted[i] * weight);
            max[i] = fmaxf(max[i], other.max[i]);
        }
    }
};

// `width` threads.
template <class T> DEVICE void v4_compress(const Params<T>& p) {
    __shared__ __align__(16) float s_pools[SETS - 1][3][MAX_WIDTH];
    const Tokens& tokens = p.tokens;
    const u32 token = blockIdx.x;
    // Most blocks stop here, so only one thread looks.
    if (!__syncthreads_or(threadIdx.x == 0 && u32(tokens.positions[token] + 1) % p.ratio == 0)) return;
    const u32 position = tokens.positions[token], sequence = tokens.sequences[token];
    const u32 members = min(u32(tokens.ring_slots), position + 1);
    u32 new_members = 0;  // those that this call brings
#pragma unroll 1
    for (u32 back = lane_index(); back < min(members, token + 1); back += WARP) {
        new_members += tokens.sequences[token - back] == sequence;
    }
    new_members = __reduce_add_sync(ALL_LANES, new_members);
    const u32 set = threadIdx.x / (p.width / 4), channel = threadIdx.x % (p.width / 4) * 4;

    // Where blocks overlap, a block gives its second halves to its own entry and its first halves to the next.
    Pool pool;
#pragma unroll 2
    for (u32 back = set; back < members; back += SETS) {
        const u32 column = channel + (back < p.ratio ? tokens.projected - p.width : 0);
        const bool is_new = back < new_members;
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
    const float factor = inverse_rms(block_sum(dot(x, x, 0.0f)), p.width, p.epsilon);
    if (set > 0) return;

    x = normalized(x, factor, load<4>(p.norm_weight + channel));
    const bool is_rotated = channel >= p.width - ROTARY;
    const u32 member = channel % ROTARY / 4;
    // In the half-split layout a thread trades for two whole pairs, with the one that is 32 channels away.
    const u32 first_pair = p.interleaved ? 2 * member : member % 8 * 4 + member / 8 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const float2 turn =
            is_rotated ? rotation(position + 1 - p.ratio, p.turns[first_pair + i], p.amplitude) : float2{1.0f, 0.0f};
        if (!p.interleaved) {
            trade(x[i], x[2 + i], 8);
            if (is_rotated) rotate(x[i], x[2 + i], turn.x, turn.y);
            trade(x[i], x[2 + i], 8);
        } else if (is_rotated) {
            rotate(x[2 * i], x[2 * i + 1], turn.x, turn.y);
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
    const bool looks = threadIdx.x == 0 && successor < tokens.count;
    if (__syncthreads_or(looks && tokens.sequences[successor] == tokens.sequences[token])) return;
    float* const g_kept = p.rings + tokens.in_ring(tokens.sequences[token], tokens.positions[token]);
#pragma unroll 1
    for (u32 column = threadIdx.x * 4; column < tokens.projected; column += blockDim.x * 4) {
        store(g_kept + column, load<4>(tokens.values + token * tokens.projected + column));
        store(g_kept + tokens.projected + column, load<4>(tokens.gates + token * tokens.projected + column));
    }
}
