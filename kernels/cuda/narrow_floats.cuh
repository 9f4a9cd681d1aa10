// e4m3 and e2m1 in software, since sm_80 has no instruction for them. Codes are finite.
#pragma once

#include "common.cuh"

constexpr float E4M3_LARGEST = 448.0f;

// The products of two pairs, rounded once.
template <class T> DEVICE u32 multiply_pairs(u32 a, u32 b);
template <> DEVICE u32 multiply_pairs<bf16>(u32 a, u32 b) {
    u32 product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
    return product;
}
template <> DEVICE u32 multiply_pairs<fp16>(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

template <class T> constexpr int FRACTION_BITS = 10;
template <> constexpr int FRACTION_BITS<bf16> = 7;

// 2^(T's bias - bias), twice. A narrow code whose fields are moved into T's is too small by that, even if subnormal.
template <class T> DEVICE constexpr u32 rebias(int bias) {
    const int own_bias = (1 << (14 - FRACTION_BITS<T>)) - 1;
    return u32(2 * own_bias - bias << FRACTION_BITS<T>) * 0x10001u;
}

// Bytes 2 * pair and 2 * pair + 1 of `codes`, exactly.
template <class T> DEVICE u32 widen_e4m3(u32 codes, int pair) {
    const u32 spread = __byte_perm(codes, 0, pair ? 0x3424 : 0x1404);
    const u32 moved = spread & 0x80008000u | (spread & 0x7f007f00u) >> (11 - FRACTION_BITS<T>);
    return multiply_pairs<T>(moved, rebias<T>(7));
}

template <class T> DEVICE Words<4> widen_e4m3_run(u32 first_codes, u32 next_codes) {
    return {{widen_e4m3<T>(first_codes, 0), widen_e4m3<T>(first_codes, 1),
             widen_e4m3<T>(next_codes, 0), widen_e4m3<T>(next_codes, 1)}};
}

// The low and the high nibble of byte `pair` of `codes`, exactly, in bfloat16.
DEVICE u32 widen_e2m1(u32 codes, int pair) {
    const u32 spread = __byte_perm(codes, 0, 0x4440 + pair) * 0x1001u;
    const u32 moved = (spread & 0x00080008u) << 12 | (spread & 0x00070007u) << (FRACTION_BITS<bf16> - 1);
    return multiply_pairs<bf16>(moved, rebias<bf16>(1));
}

// `magnitude` rounded to nearest even in a format with these fraction bits and this least normal number.
template <int BITS> DEVICE float round_magnitude(float magnitude, float least_normal) {
    // Beside this addend, float32 keeps only those bits.
    const float binade = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000u), least_normal);
    const float addend = __fmul_rn(binade, float(1 << (23 - BITS)));
    return __fadd_rn(magnitude, addend) - addend;
}

// The nearest e4m3 or e2m1 value. Larger magnitudes saturate.
DEVICE float round_e4m3(float x) { return copysignf(round_magnitude<3>(fminf(fabsf(x), E4M3_LARGEST), 0x1p-6f), x); }
DEVICE float round_e2m1(float x) { return copysignf(round_magnitude<1>(fminf(fabsf(x), 6.0f), 1.0f), x); }

// The codes of eight e4m3 values: the inverse of `widen_e4m3_run`.
DEVICE Words<2> e4m3_codes(const Floats<8>& values) {
    Words<4> spread;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
        const u32 moved = pack_pair<fp16>(values[2 * pair] * 0x1p-8f, values[2 * pair + 1] * 0x1p-8f);
        spread.words[pair] = moved & 0x80008000u | moved << 1;
    }
    return {{__byte_perm(spread.words[0], spread.words[1], 0x7531),
             __byte_perm(spread.words[2], spread.words[3], 0x7531)}};
}

// Any fraction bit carries into the exponent.
DEVICE float next_power_of_two(float x) { return __uint_as_float(__float_as_uint(x) + 0x7fffffu & 0x7f800000u); }

template <int N> DEVICE float largest_magnitude(const Floats<N>& x, float largest) {
#pragma unroll
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(x[i]));
    return largest;
}
