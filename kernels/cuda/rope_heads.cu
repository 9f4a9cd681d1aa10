// rope/heads: normalises each head, and applies RoPE to its first or its last 64 channels.
//
//   Bytes     2 elements per channel. The norm's weight and the frequencies stay in L2.
//   FLOPs     4 per channel, and 32 sines and cosines per head.
//   Limit     Memory.
//   Schedule  Eight lanes hold a head in registers, with one vector per lane for each 64 channels, so the RoPE channels
//             are one vector of each lane. A lane rotates four pairs. In the half-split (NeoX) layout it first swaps
//             values with another lane to get whole pairs.

#include "rope.cuh"

constexpr int THREADS = 128;
constexpr int HEAD_LANES = ROPE_DIM / 8;
constexpr int MAX_VECTORS = 8;
static_assert(HEAD_LANES == 8, "the half-split layout pairs lanes 0 to 3 of a head with lanes 4 to 7");
static_assert(is_whole_warps(THREADS), "every lane joins the shuffles");
static_assert(MAX_VECTORS * ROPE_DIM >= 512, "a head of the contract's largest size must fit in registers");

enum class Norm : u32 { NONE, RMS, LAYER };

template <class T> struct Params {
    const T* x;            // [tokens * heads, width]
    const T* weight;       // [width], or null
    const T* bias;         // [width], or null
    const i64* positions;  // [tokens]
    const u64* inv_freq;   // [32], as for rope/append; negated for the inverse rotation
    T* out;                // [tokens * heads, width]
    u64 x_stride, out_stride;
    u32 rows, heads, vectors;
    u32 rotated;           // the index of the vector that RoPE applies to
    u32 interleaved;
    Norm norm;
    float mscale, epsilon;
};

template <class T> DEVICE void rotate_vector(const Params<T>& p, Floats<8>& x, i64 position) {
    const u32 head_lane = threadIdx.x % HEAD_LANES;
    const u32 first_pair = p.interleaved ? 4 * head_lane : head_lane % 4 * 8 + head_lane / 4 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 cos_sin = rope_cos_sin(position, p.inv_freq[first_pair + i], p.mscale);
        if (p.interleaved) {
            rotate(x[2 * i], x[2 * i + 1], cos_sin.x, cos_sin.y);
        } else {
            transpose_pair(x[i], x[4 + i], HEAD_LANES / 2);
            rotate(x[i], x[4 + i], cos_sin.x, cos_sin.y);
            transpose_pair(x[i], x[4 + i], HEAD_LANES / 2);
        }
    }
}

template <class T> DEVICE void rope_heads(const Params<T>& p) {
    // Lanes past the last row repeat it, so that they can join the shuffles.
    const u32 wanted = blockIdx.x * (THREADS / HEAD_LANES) + threadIdx.x / HEAD_LANES, row = min(wanted, p.rows - 1);
    const u32 own = threadIdx.x % HEAD_LANES * 8, width = p.vectors * ROPE_DIM;
    Packed<T, 8> held[MAX_VECTORS];
    const auto for_each_vector = [&](auto work) {
#pragma unroll
        for (int vector = 0; vector < MAX_VECTORS; ++vector) {
            if (vector < p.vectors) work(vector, vector * ROPE_DIM + own);
        }
    };
    for_each_vector([&](int vector, u32 channel) {
        held[vector] = *reinterpret_cast<const Packed<T, 8>*>(p.x + row * p.x_stride + channel);
    });

    float mean = 0.0f, factor = 1.0f;
    const auto centred = [&](int vector) {
        Floats<8> x = unpack(held[vector]);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] -= mean;
        return x;
    };
    if (p.norm == Norm::LAYER) {
        float sum = 0.0f;
        for_each_vector([&](int vector, u32) {
            for (const float value : unpack(held[vector]).values) sum += value;
        });
        mean = warp_reduce_sum<HEAD_LANES>(sum) / float(width);
    }
    if (p.norm != Norm::NONE) {
        float squares = 0.0f;
        for_each_vector([&](int vector, u32) { squares = dot(centred(vector), centred(vector), squares); });
        factor = inverse_rms(warp_reduce_sum<HEAD_LANES>(squares), width, p.epsilon);
    }

    T* const g_out = p.out + row * p.out_stride;
    Floats<8> rope_part;
    for_each_vector([&](int vector, u32 channel) {
        Floats<8> x = p.weight ? normalized(centred(vector), factor, load<8>(p.weight + channel))
                               : scaled(factor, centred(vector));
        if (p.bias) add_scaled(x, 1.0f, load<8>(p.bias + channel));
        if (vector == p.rotated) rope_part = x;
        else if (wanted == row) store(g_out + channel, x);
    });
    rotate_vector(p, rope_part, p.positions[row / p.heads]);
    if (wanted == row) store(g_out + (p.rotated * ROPE_DIM + own), rope_part);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) rope_heads_##T(const Params<T> p) { rope_heads(p); }
FOR_ALL_TYPES(ENTRY)
