// Converts e4m3 and e2m1 in software, since sm_80 has no instruction for them. No input may be NaN.
#pragma once

#include "common.cuh"

constexpr float E4M3_MAX = 448.0f;

// Multiplies two packed pairs elementwise, with one rounding.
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

template <class T> constexpr int MANTISSA_BITS = 10;
template <> constexpr int MANTISSA_BITS<bf16> = 7;

// A packed pair of 2^(T's bias - bias). Moving the fields of an FP8 or FP4 value into T's leaves it too small by that
// factor, even if it is subnormal.
template <class T> DEVICE constexpr u32 rebias(int bias) {
    const int own_bias = (1 << (14 - MANTISSA_BITS<T>)) - 1;
    return u32(2 * own_bias - bias << MANTISSA_BITS<T>) * 0x10001u;
}

// Converts bytes 2 * pair and 2 * pair + 1 of `codes` to T, exactly.
template <class T> DEVICE u32 widen_e4m3(u32 codes, int pair) {
    const u32 spread = __byte_perm(codes, 0, pair ? 0x3424 : 0x1404);
    const u32 moved = spread & 0x80008000u | (spread & 0x7f007f00u) >> (11 - MANTISSA_BITS<T>);
    return multiply_pairs<T>(moved, rebias<T>(7));
}

#if __CUDA_ARCH__ >= 900
// Hopper has an instruction for this one.
template <> DEVICE u32 widen_e4m3<fp16>(u32 codes, int pair) {
    u32 wide;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(static_cast<unsigned short>(codes >> 16 * pair)));
    return wide;
}
#endif

template <class T> DEVICE Words<4> widen_e4m3x8(u32 first_codes, u32 next_codes) {
    return {{widen_e4m3<T>(first_codes, 0), widen_e4m3<T>(first_codes, 1),
             widen_e4m3<T>(next_codes, 0), widen_e4m3<T>(next_codes, 1)}};
}

// Converts both nibbles of byte `pair` of `codes` to bfloat16, exactly.
DEVICE u32 widen_e2m1(u32 codes, int pair) {
    const u32 spread = __byte_perm(codes, 0, 0x4440 + pair) * 0x1001u;
    const u32 moved = (spread & 0x00080008u) << 12 | (spread & 0x00070007u) << (MANTISSA_BITS<bf16> - 1);
    return multiply_pairs<bf16>(moved, rebias<bf16>(1));
}

// Rounds `magnitude` to nearest even in a format with BITS mantissa bits and this smallest normal number.
template <int BITS> DEVICE float round_magnitude(float magnitude, float least_normal) {
    // Adding this number makes float32 round away all other bits.
    const float binade = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000u), least_normal);
    const float addend = __fmul_rn(binade, float(1 << (23 - BITS)));
    return __fadd_rn(magnitude, addend) - addend;
}

// The nearest e4m3 or e2m1 value. Larger magnitudes saturate.
DEVICE float round_e4m3(float x) { return copysignf(round_magnitude<3>(fminf(fabsf(x), E4M3_MAX), 0x1p-6f), x); }
DEVICE float round_e2m1(float x) { return copysignf(round_magnitude<1>(fminf(fabsf(x), 6.0f), 1.0f), x); }

// Encodes eight values that e4m3 represents exactly: the inverse of `widen_e4m3x8`.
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

// Any mantissa bit carries into the exponent.
DEVICE float next_power_of_two(float x) { return __uint_as_float(__float_as_uint(x) + 0x7fffffu & 0x7f800000u); }

template <int N> DEVICE float abs_max(const Floats<N>& x, float amax) {
#pragma unroll
    for (int i = 0; i < N; ++i) amax = fmaxf(amax, fabsf(x[i]));
    return amax;
}
