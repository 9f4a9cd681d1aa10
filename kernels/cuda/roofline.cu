// Loops that only copy memory or multiply, to measure a GPU's roofline peaks. None computes an operation.

#include "tensor_core.cuh"

// Independent accumulators, enough to hide the latency of one instruction.
constexpr int CHAINS = 8;
constexpr int UNROLL = 16;

struct Params {
    float* sink;          // a value for each thread; for the copy, the target
    const float* source;  // only for the copy
    u32 rounds;
    float seed;           // not known to the compiler
};

DEVICE u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Each thread moves `rounds` times 16 bytes.
extern "C" __global__ void roof_copy(const Params p) {
    const u64 first = u64(blockIdx.x) * blockDim.x * p.rounds + threadIdx.x;
#pragma unroll 4
    for (u32 round = 0; round < p.rounds; ++round) {
        const u64 at = first + u64(round) * blockDim.x;
        reinterpret_cast<float4*>(p.sink)[at] = reinterpret_cast<const float4*>(p.source)[at];
    }
}

// Each thread does UNROLL * CHAINS multiply-adds in a round.
extern "C" __global__ void roof_float32(const Params p) {
    float acc[CHAINS], total = 0.0f;
    for (int chain = 0; chain < CHAINS; ++chain) acc[chain] = threadIdx.x + chain;
#pragma unroll 1
    for (u32 round = 0; round < p.rounds; ++round) {
#pragma unroll
        for (int step = 0; step < UNROLL * CHAINS; ++step) {
            acc[step % CHAINS] = fmaf(acc[step % CHAINS], p.seed, p.seed);
        }
    }
    for (float sum : acc) total += sum;
    p.sink[thread_index()] = total;
}

// Each warp does UNROLL * CHAINS m16n8k16 in a round.
extern "C" __global__ void roof_tensor(const Params p) {
    const u32 pair = pack_pair<bf16>(p.seed * (threadIdx.x + 1), -p.seed * threadIdx.x);
    Floats<4> acc[CHAINS] = {};
#pragma unroll 1
    for (u32 round = 0; round < p.rounds; ++round) {
#pragma unroll
        for (int step = 0; step < UNROLL * CHAINS; ++step) {
            mma<bf16>(acc[step % CHAINS], {{pair, pair, pair, pair}}, pair, pair + step % CHAINS);
        }
    }
    float total = 0.0f;
    for (auto& sum : acc) total += sum[0] + sum[1] + sum[2] + sum[3];
    p.sink[thread_index()] = total;
}
