// rope/append: applies RoPE to the queries and the shared key, normalises the latent, and writes the KV entry.
//
//   Bytes     2 * (64 * heads + 576) elements per token.
//   FLOPs     3 per element, and 32 sines and cosines per token.
//   Limit     Memory; launch latency for a few tokens.
//   Schedule  A block per token. Warp 0 computes the token's 32 cosines and sines while warp 1 normalises the latent.
//             Then four threads rotate each head, and the key is treated as one more head.

#include "rope.cuh"

constexpr int KV_LORA_RANK = 512;
constexpr int MAX_THREADS = 256;
static_assert(PAIRS == WARP, "each lane of warp 0 computes the angle of one pair");
static_assert(PAIRS == 4 * 8, "four threads rotate a head, with 8 pairs each");
static_assert(is_whole_warps(MAX_THREADS) && MAX_THREADS >= 2 * WARP, "warp 1 normalises the latent");

template <class T> struct Params {
    const T* q;            // [tokens * heads, 64]
    const T* kv;           // [tokens, 576]
    const T* norm_weight;  // [512]
    const i64* positions;  // [tokens]
    const i64* slots;      // [tokens]
    const u64* inv_freq;   // [32]: each pair's frequency, in units of 2^-64 turns per position
    T* q_out;              // [tokens * heads, 64]
    T* cache;              // [slots, 576]
    u64 q_stride, kv_stride, q_out_stride;
    u32 heads, interleaved;
    float mscale, epsilon;
};

// Rotates channels `first` to `first + 7` of both halves of a head. They make whole pairs in either layout.
template <class T>
DEVICE void rotate_part(const T* g_head, T* g_out, u32 first, bool interleaved,
                        const float* s_cos, const float* s_sin) {
    Floats<8> low = load<8>(g_head + first), high = load<8>(g_head + PAIRS + first);
    if (interleaved) {
        const Floats<4> low_cos = load<4>(s_cos + first / 2), high_cos = load<4>(s_cos + (PAIRS + first) / 2);
        const Floats<4> low_sin = load<4>(s_sin + first / 2), high_sin = load<4>(s_sin + (PAIRS + first) / 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            rotate(low[2 * i], low[2 * i + 1], low_cos[i], low_sin[i]);
            rotate(high[2 * i], high[2 * i + 1], high_cos[i], high_sin[i]);
        }
    } else {
        const Floats<8> cosines = load<8>(s_cos + first), sines = load<8>(s_sin + first);
#pragma unroll
        for (int i = 0; i < 8; ++i) rotate(low[i], high[i], cosines[i], sines[i]);
    }
    store(g_out + first, low);
    store(g_out + PAIRS + first, high);
}

// One whole warp must call this.
template <class T> DEVICE void normalize_latent(const Params<T>& p, const T* g_latent, T* g_entry, u32 lane) {
    constexpr int N = VECTOR<T>, PASSES = KV_LORA_RANK / (WARP * N);
    static_assert(KV_LORA_RANK % (WARP * N) == 0, "every lane takes the same number of 16-byte vectors of the latent");
    Floats<N> latent[PASSES], weight[PASSES];
    float squares = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        latent[pass] = load<N>(g_latent + (pass * WARP + lane) * N);
        weight[pass] = load<N>(p.norm_weight + (pass * WARP + lane) * N);
        squares = dot(latent[pass], latent[pass], squares);
    }
    const float factor = inverse_rms(warp_reduce_sum(squares), KV_LORA_RANK, p.epsilon);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        store(g_entry + (pass * WARP + lane) * N, normalized(latent[pass], factor, weight[pass]));
    }
}

// Needs at least two warps.
template <class T> DEVICE void rope_append(const Params<T>& p) {
    __shared__ __align__(16) float s_cos[PAIRS], s_sin[PAIRS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u64 token = blockIdx.x;
    const i64 slot = p.slots[token];
    const bool appends = slot >= 0;
    const T* g_kv = p.kv + token * p.kv_stride;
    T* g_entry = p.cache + slot * (KV_LORA_RANK + ROPE_DIM);

    if (warp == 0) {
        const float2 cos_sin = rope_cos_sin(p.positions[token], p.inv_freq[lane], p.mscale);
        s_cos[lane] = cos_sin.x;
        s_sin[lane] = cos_sin.y;
    } else if (warp == 1 && appends) {
        normalize_latent(p, g_kv, g_entry, lane);
    }
    __syncthreads();

#pragma unroll 1
    for (u32 head = threadIdx.x / 4; head < p.heads + appends; head += blockDim.x / 4) {
        const bool is_key = head == p.heads;
        const u64 row = token * p.heads + head;
        rotate_part(is_key ? g_kv + KV_LORA_RANK : p.q + row * p.q_stride,
                    is_key ? g_entry + KV_LORA_RANK : p.q_out + row * p.q_out_stride,
                    threadIdx.x % 4 * 8, p.interleaved, s_cos, s_sin);
    }
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS) rope_append_##T(const Params<T> p) { rope_append(p); }
FOR_ALL_TYPES(ENTRY)
