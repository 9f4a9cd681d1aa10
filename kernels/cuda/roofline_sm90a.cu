// Measures the peak of Hopper's tensor cores, which mma.sync does not reach. See roofline.cu.

#include "wgmma.cuh"

constexpr int BOXES_PER_ROUND = 4;

struct Params {
    float* sink;          // a value for each thread
    const float* unused;
    u32 rounds;
    float seed;
};

// In each round, a warpgroup does BOXES_PER_ROUND GEMMs with M = 64, N = 128 and 128 bytes of K.
template <class T> DEVICE void multiply(const Params& p) {
    __shared__ Box<128> s_box;
    // Varied bits draw the power that real operands do. These are small and finite in both types.
    for (u32 word = threadIdx.x; word < sizeof s_box / 4; word += blockDim.x) {
        reinterpret_cast<u32*>(&s_box)[word] = word * 0x9e3779b9u & 0x8f8f8f8fu | 0x30303030u;
    }
    fence_async_proxy();
    __syncthreads();
    Floats<4> acc[16] = {};
#pragma unroll 1
    for (u32 round = 0; round < p.rounds; ++round) {
        run_wgmma([&] {
#pragma unroll
            for (int box = 0; box < BOXES_PER_ROUND; ++box) wgmma_boxes<T>(acc, s_box, box % 2 * 64, s_box, true);
        }, acc);
    }
    float total = 0.0f;
    for (auto& sum : acc) total += sum[0] + sum[1] + sum[2] + sum[3];
    p.sink[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

extern "C" __global__ void roof_wgmma_bf16(const Params p) { multiply<bf16>(p); }
extern "C" __global__ void roof_wgmma_e4m3(const Params p) { multiply<e4m3>(p); }
