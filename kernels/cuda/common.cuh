// Element types, vector accesses and reductions. No CUDA header is included, so NVRTC alone builds the kernels.
#pragma once

#define DEVICE __device__ __forceinline__

// Expands ENTRY(T) for each activation type. The kernel's name ends with the name of T.
#define FOR_HALF_TYPES(ENTRY) ENTRY(bf16) ENTRY(fp16)
#define FOR_ALL_TYPES(ENTRY) FOR_HALF_TYPES(ENTRY) ENTRY(fp32)

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { unsigned short bits; };
struct fp16 { unsigned short bits; };
using fp32 = float;

constexpr int WARP = 32;
constexpr u32 FULL_MASK = 0xffffffffu;

// Hardware limits. They are enumerators because NVRTC emits a PTX global for every constexpr variable.
enum {
    MAX_BLOCK_THREADS = 1024,
    MAX_STATIC_SHARED_BYTES = 48 * 1024,
    SM80_SHARED_BYTES = 163 * 1024,  // that one block can opt in to
    SM90_SHARED_BYTES = 227 * 1024,
};

DEVICE constexpr bool is_power_of_two(int x) { return x > 0 && (x & (x - 1)) == 0; }

// Full-mask shuffles and block reductions need a block without a partial warp.
DEVICE constexpr bool is_whole_warps(int threads) { return threads % WARP == 0 && threads <= MAX_BLOCK_THREADS; }

// Elements in one 16-byte access.
template <class T> constexpr int VECTOR = 16 / sizeof(T);

// An activation type that is known only at run time, for work that is too rare to compile three times.
enum class Element : u32 { BF16, FP16, FP32 };

DEVICE u32 lane_index() { return threadIdx.x % WARP; }
DEVICE u32 warp_index() { return threadIdx.x / WARP; }
DEVICE u32 ceil_div(u32 count, u32 unit) { return (count + unit - 1) / unit; }
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Tells the compiler that the whole warp has this value. It may then keep it in a uniform register.
DEVICE u32 uniform(u32 x) { return __shfl_sync(FULL_MASK, x, 0); }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float to_float(fp32 x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(fp16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE float element_at(const void* elements, Element type, u64 index) {
    if (type == Element::BF16) return to_float(static_cast<const bf16*>(elements)[index]);
    if (type == Element::FP16) return to_float(static_cast<const fp16*>(elements)[index]);
    return static_cast<const fp32*>(elements)[index];
}

// Two 16-bit elements in one register. Packing rounds to nearest even and overflows to infinity.
template <class T> DEVICE u32 pack_pair(float low, float high);
template <> DEVICE u32 pack_pair<bf16>(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
template <> DEVICE u32 pack_pair<fp16>(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class T> DEVICE float2 unpack_pair(u32 pair);
template <> DEVICE float2 unpack_pair<bf16>(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}
template <> DEVICE float2 unpack_pair<fp16>(u32 pair) {
    fp16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low.bits), "=h"(high.bits) : "r"(pair));
    return {to_float(low), to_float(high)};
}

// N consecutive elements in registers, converted to float32.
template <int N> struct Floats {
    float values[N];
    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
};

// N elements in their storage type. The alignment makes the compiler emit 16-byte accesses, or one of 8 bytes.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? 8 : 16) Packed {
    static_assert(N * sizeof(T) == 8 || N * sizeof(T) % 16 == 0, "a vector access moves 8 bytes or a multiple of 16");
    u32 words[N * sizeof(T) / 4];
};

template <class T, int N> DEVICE Packed<T, N> pack(const Floats<N>& x) {
    Packed<T, N> packed;
#pragma unroll
    for (int i = 0; i < N * sizeof(T) / 4; ++i) {
        if constexpr (sizeof(T) == 4) packed.words[i] = __float_as_uint(x[i]);
        else packed.words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
    }
    return packed;
}

template <class T, int N> DEVICE Floats<N> unpack(Packed<T, N> packed) {
    Floats<N> x;
#pragma unroll
    for (int i = 0; i < N * sizeof(T) / 4; ++i) {
        if constexpr (sizeof(T) == 4) {
            x[i] = __uint_as_float(packed.words[i]);
        } else {
            const float2 pair = unpack_pair<T>(packed.words[i]);
            x[2 * i] = pair.x;
            x[2 * i + 1] = pair.y;
        }
    }
    return x;
}

// 8 bytes of any type, or a multiple of 16.
template <int WORDS> using Words = Packed<fp32, WORDS>;
template <int WORDS> DEVICE Words<WORDS> load_words(const void* source) {
    return *static_cast<const Words<WORDS>*>(source);
}
template <int WORDS> DEVICE void store_words(void* target, Words<WORDS> x) { *static_cast<Words<WORDS>*>(target) = x; }

template <int N, class T> DEVICE Packed<T, N> load_packed(const T* source) {
    return *reinterpret_cast<const Packed<T, N>*>(source);
}
template <class T, int N> DEVICE void store_packed(T* target, Packed<T, N> x) {
    *reinterpret_cast<Packed<T, N>*>(target) = x;
}

template <int N, class T> DEVICE Floats<N> load(const T* source) { return unpack(load_packed<N>(source)); }

// Returns what was stored, which is `x` as rounded to T.
template <class T, int N> DEVICE Floats<N> store(T* target, const Floats<N>& x) {
    const Packed<T, N> packed = pack<T>(x);
    store_packed(target, packed);
    return unpack(packed);
}

template <int N> DEVICE float dot(const Floats<N>& a, const Floats<N>& b, float sum) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum = fmaf(a[i], b[i], sum);
    return sum;
}

template <int N> DEVICE float total(const Floats<N>& x) {
    float sum = x[0];
#pragma unroll
    for (int i = 1; i < N; ++i) sum += x[i];
    return sum;
}

// sum += weight * x
template <int N> DEVICE void add_scaled(Floats<N>& sum, float weight, const Floats<N>& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = fmaf(weight, x[i], sum[i]);
}

template <int N> DEVICE Floats<N> scaled(float weight, Floats<N> x) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] *= weight;
    return x;
}

// Butterfly reductions over LANES lanes that lie STEP apart. All of those lanes get the same bits.
template <int LANES = WARP, int STEP = 1> DEVICE float warp_reduce_sum(float x) {
    static_assert(is_power_of_two(LANES) && is_power_of_two(STEP), "an XOR butterfly needs powers of two");
    static_assert(LANES * STEP <= WARP, "a shuffle cannot leave its warp");
#pragma unroll
    for (int mask = STEP; mask < LANES * STEP; mask *= 2) x += __shfl_xor_sync(FULL_MASK, x, mask);
    return x;
}

template <int LANES = WARP> DEVICE float warp_reduce_max(float x) {
    static_assert(is_power_of_two(LANES) && LANES <= WARP, "an XOR butterfly covers a power of two of a warp's lanes");
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) x = fmaxf(x, __shfl_xor_sync(FULL_MASK, x, mask));
    return x;
}

// An inclusive prefix sum across the warp.
DEVICE u32 warp_inclusive_sum(u32 x) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u32 earlier = __shfl_up_sync(FULL_MASK, x, distance);
        if (lane_index() >= distance) x += earlier;
    }
    return x;
}

// A 2x2 transpose between two lanes that lie `distance` apart: the lower lane ends with both lanes' `first`, and the
// upper lane with both lanes' `second`.
template <class V> DEVICE void transpose_pair(V& first, V& second, u32 distance) {
    const bool is_upper = threadIdx.x & distance;
    const V got = __shfl_xor_sync(FULL_MASK, is_upper ? first : second, distance);
    first = is_upper ? got : first;
    second = is_upper ? second : got;
}

// Returns the block's sum to every thread. The block must have whole warps, and a kernel may call this only once.
DEVICE float block_reduce_sum(float x) {
    __shared__ float s_warp_sums[WARP];
    const u32 lane = threadIdx.x % WARP;
    x = warp_reduce_sum(x);
    if (lane == 0) s_warp_sums[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_reduce_sum(lane < blockDim.x / WARP ? s_warp_sums[lane] : 0.0f);
}

// 1 / sqrt(mean + epsilon), with correctly rounded steps: an error here would bias a whole row.
DEVICE float inverse_rms(float squares, u32 count, float epsilon) {
    return 1.0f / sqrtf(squares / float(count) + epsilon);
}

// weight * x * factor: the last step of an RMS norm.
template <int N> DEVICE Floats<N> normalized(Floats<N> x, float factor, const Floats<N>& weight) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = x[i] * factor * weight[i];
    return x;
}

constexpr float LN_2 = 0.693147180559945309f;
constexpr float LOG2_E = 1.442695040888963407f;

DEVICE float exp2_approx(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// The exponential never overflows, so both tails keep their relative accuracy.
DEVICE float sigmoid(float z) {
    const float tail = expf(-fabsf(z));
    return (z >= 0.0f ? 1.0f : tail) / (1.0f + tail);
}
