// rope/heads: normalises each head, and rotates its first or its last 64 channels.
//
//   Bytes     2 elements per channel. The norm's weight and the frequencies stay in L2.
//   FLOPs     4 per channel, and 32 sines and cosines per head.
//   Limit     Memory.
//   Schedule  Eight lanes hold a head in registers, 64 channels to a vector, so the rotated ones are one vector of
//             each lane. A lane makes four rotations; in the half-split layout it first trades for whole pairs.

#include "rotation.cuh"

constexpr int THREADS = 128;
constexpr int TEAM = ROTARY / 8;
constexpr int MAX_VECTORS = 8;

enum class Norm : u32 { NONE, RMS, LAYER };

template <class T> struct Params {
    const T* x;            // [tokens * heads, width]
    const T* weight;       // [width], or null
    const T* bias;         // [width], or null
    const i64* positions;  // [tokens]
    const u64* turns;      // [32], as for rope/append; negated for the inverse rotation
    T* out;                // [tokens * heads, width]
    u64 x_stride, out_stride;
    u32 rows, heads, vectors;
    u32 rotated;           // which vector
    u32 interleaved;
    Norm norm;
    float amplitude, epsilon;
};

template <class T> DEVICE void rotate_vector(const Params<T>& p, Floats<8>& x, i64 position) {
    const u32 member = threadIdx.x % TEAM, first_pair = p.interleaved ? 4 * member : member % 4 * 8 + member / 4 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 turn = rotation(position, p.turns[first_pair + i], p.amplitude);
        if (p.interleaved) {
            rotate(x[2 * i], x[2 * i + 1], turn.x, turn.y);
        } else {
            trade(x[i], x[4 + i], TEAM / 2);
            rotate(x[i], x[4 + i], turn.x, turn.y);
            trade(x[i], x[4 + i], TEAM / 2);
        }
    }
}

template <class T> DEVICE void rope_heads(const Params<T>& p) {
    // A team without a row repeats the last one, so that it can join the shuffles.
    const u32 wanted = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, row = min(wanted, p.rows - 1);
    const u32 own = threadIdx.x % TEAM * 8, width = p.vectors * ROTARY;
    Packed<T, 8> held[MAX_VECTORS];
    const auto for_each_vector = [&](auto work) {
#pragma unroll
        for (int vector = 0; vector < MAX_VECTORS; ++vector) {
            if (vector < p.vectors) work(vector, vector * ROTARY + own);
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
        mean = lane_sum<TEAM>(sum) / float(width);
    }
    if (p.norm != Norm::NONE) {
        float squares = 0.0f;
        for_each_vector([&](int vector, u32) { squares = dot(centred(vector), centred(vector), squares); });
        factor = inverse_rms(lane_sum<TEAM>(squares), width, p.epsilon);
    }

    T* const g_out = p.out + row * p.out_stride;
    Floats<8> turning;
    for_each_vector([&](int vector, u32 channel) {
        Floats<8> x = p.weight ? normalized(centred(vector), factor, load<8>(p.weight + channel))
                               : scaled(factor, centred(vector));
        if (p.bias) add_scaled(x, 1.0f, load<8>(p.bias + channel));
        if (vector == p.rotated) turning = x;
        else if (wanted == row) store(g_out + channel, x);
    });
    rotate_vector(p, turning, p.positions[row / p.heads]);
    if (wanted == row) store(g_out + (p.rotated * ROTARY + own), turning);
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) rope_heads_##T(const Params<T> p) { rope_heads(p); }
FOR_ALL_TYPES(ENTRY)
