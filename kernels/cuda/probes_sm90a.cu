// Probes how wgmma accumulates. See probes.cu.

#include "wgmma.cuh"

struct Params {
    const u32* a;    // [blocks, 64 rows, 128 bytes]
    const u32* b;    // the same
    const float* c;  // [blocks, threads, 32]
    float* d;        // the same
};

// d = a * the transpose of b + c, with a chain of four wgmma for each block, which is one warpgroup.
template <class T> DEVICE void multiply(const Params& p) {
    __shared__ Box<64> s_a, s_b;
    constexpr u32 WORDS = sizeof s_a / 4;
    for (u32 word = threadIdx.x; word < WORDS; word += WARPGROUP) {
        reinterpret_cast<u32*>(&s_a)[word] = p.a[blockIdx.x * WORDS + word];
        reinterpret_cast<u32*>(&s_b)[word] = p.b[blockIdx.x * WORDS + word];
    }
    fence_async_proxy();
    __syncthreads();
    const u32 first = (blockIdx.x * WARPGROUP + threadIdx.x) * 32;
    Floats<4> acc[8];
#pragma unroll
    for (int block = 0; block < 8; ++block) acc[block] = load<4>(p.c + first + 4 * block);
    run_wgmma([&] { wgmma_boxes<T>(acc, s_a, 0, s_b, true); }, acc);
#pragma unroll
    for (int block = 0; block < 8; ++block) store(p.d + first + 4 * block, acc[block]);
}

extern "C" __global__ void probe_wgmma_bf16(const Params p) { multiply<bf16>(p); }
extern "C" __global__ void probe_wgmma_fp16(const Params p) { multiply<fp16>(p); }
extern "C" __global__ void probe_wgmma_e4m3(const Params p) { multiply<e4m3>(p); }
