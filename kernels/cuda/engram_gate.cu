// engram/gate: adds Engram's value to each stream, by a gate of how well the stream matches its key.
//
//   Bytes     13 * hidden elements per token. The weights stay in L2.
//   FLOPs     10 per channel of each stream.
//   Limit     Memory; launch latency for a few tokens.
//   Schedule  A block per token. Each thread keeps its channels of all streams in registers across the block's one
//             reduction, so nothing is read twice.

#include "hc_mix.cuh"

constexpr int MAX_THREADS = 512;
constexpr int THREAD_CHANNELS = 16;
constexpr float LEAST_DOT = 1e-6f;
static_assert(MAX_THREADS * THREAD_CHANNELS >= 8192, "one block must hold the contract's largest hidden size");

template <class T> struct Params {
    const T* streams;     // [tokens, 4, hidden]
    const T* kv;          // [tokens, 5 * hidden]: four keys, and the value
    const T* q_weight;    // [4, hidden]
    const T* k_weight;    // [4, hidden]
    const bool* is_text;  // [tokens], or null
    T* out;               // [tokens, 4, hidden]
    u64 kv_stride;
    u32 hidden;           // at most THREAD_CHANNELS * blockDim.x
    float epsilon;
};

// What is summed over a stream's channels.
enum { STREAM_SQUARES, KEY_SQUARES, PRODUCTS, SUMS };

// Returns the gate of stream `lane % 4`, from each thread's sums.
template <class T> DEVICE float gate_of_lane(const Params<T>& p, const float (&own)[STREAMS][SUMS]) {
    __shared__ float s_sums[MAX_THREADS / WARP][STREAMS][SUMS];
#pragma unroll
    for (int i = 0; i < STREAMS * SUMS; ++i) {
        const float sum = warp_reduce_sum(own[i / SUMS][i % SUMS]);
        if (lane_index() == 0) s_sums[warp_index()][i / SUMS][i % SUMS] = sum;
    }
    __syncthreads();
    float sums[SUMS] = {};
#pragma unroll
    for (int kind = 0; kind < SUMS; ++kind) {
        for (u32 warp = lane_index() / STREAMS; warp < blockDim.x / WARP; warp += WARP / STREAMS) {
            sums[kind] += s_sums[warp][threadIdx.x % STREAMS][kind];
        }
        sums[kind] = warp_reduce_sum<WARP / STREAMS, STREAMS>(sums[kind]);
    }
    const float dot = sums[PRODUCTS] * inverse_rms(sums[STREAM_SQUARES], p.hidden, p.epsilon) *
                      inverse_rms(sums[KEY_SQUARES], p.hidden, p.epsilon) / sqrtf(float(p.hidden));
    return sigmoid(copysignf(sqrtf(fmaxf(fabsf(dot), LEAST_DOT)), dot));
}

template <class T> DEVICE void engram_gate(const Params<T>& p) {
    constexpr int N = VECTOR<T>, PASSES = THREAD_CHANNELS / N;
    const u64 token = blockIdx.x;
    const T* const g_kv = p.kv + token * p.kv_stride;
    const auto channel = [](int pass) { return (pass * blockDim.x + threadIdx.x) * N; };

    StreamVectors<T, N> held[PASSES];
    float sums[STREAMS][SUMS] = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        if (channel(pass) >= p.hidden) continue;
        held[pass] = held[pass].load(p.streams + token * STREAMS * p.hidden + channel(pass), p.hidden);
#pragma unroll
        for (int stream = 0; stream < STREAMS; ++stream) {
            const u32 own = stream * p.hidden + channel(pass);
            const Floats<N> x = unpack(held[pass].streams[stream]), key = load<N>(g_kv + own);
            const Floats<N> query = normalized(x, 1.0f, load<N>(p.q_weight + own));
            const Floats<N> weighted_key = normalized(key, 1.0f, load<N>(p.k_weight + own));
            sums[stream][STREAM_SQUARES] = dot(x, x, sums[stream][STREAM_SQUARES]);
            sums[stream][KEY_SQUARES] = dot(key, key, sums[stream][KEY_SQUARES]);
            sums[stream][PRODUCTS] = dot(query, weighted_key, sums[stream][PRODUCTS]);
        }
    }
    const float own_gate = gate_of_lane(p, sums) * float(!p.is_text || p.is_text[token]);
    Floats<STREAMS> gates;
#pragma unroll
    for (int stream = 0; stream < STREAMS; ++stream) gates[stream] = __shfl_sync(FULL_MASK, own_gate, stream);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        if (channel(pass) >= p.hidden) continue;
        const Floats<N> value = load<N>(g_kv + STREAMS * p.hidden + channel(pass));
#pragma unroll
        for (int stream = 0; stream < STREAMS; ++stream) {
            Floats<N> out = unpack(held[pass].streams[stream]);
            add_scaled(out, gates[stream], value);
            store(p.out + (token * STREAMS + stream) * p.hidden + channel(pass), out);
        }
    }
}

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) engram_gate_##T(const Params<T> p) { engram_gate(p); }
FOR_ALL_TYPES(ENTRY)
