// c [64, 8] = a [64, 64] b [8, 64]^T, by one warpgroup. TMA brings a, and the threads bring b.
#include "hopper.cuh"

// Rows of 128 bytes with the 128-byte swizzle, so groups of 8 rows lie 1024 bytes apart.
__device__ u64 describe(const void* s_tile) {
    return shared(s_tile) >> 4 | 1ull << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

extern "C" __global__ void wgmma_tile(const __grid_constant__ TensorMap a, const uint4* b, float2* c) {
    __shared__ alignas(1024) uint4 s_a[64][8];
    __shared__ alignas(1024) uint4 s_b[8][8];
    __shared__ Barrier landed;
    const int thread = threadIdx.x, row = thread / 8, chunk = thread % 8;
    if (thread == 0) {
        landed.init(1);
        fence_proxy();
        landed.arrive_expecting(sizeof s_a);
        load_tile(s_a, a, 0, 0, landed);
    }
    if (row < 8) s_b[row][chunk ^ row] = b[thread];
#ifndef NO_PROXY_FENCE
    fence_proxy();
#endif
    __syncthreads();
    landed.wait(0);

    float d[4] = {};
    asm volatile("wgmma.fence.sync.aligned;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory");
#pragma unroll
    for (int step = 0; step < 4; step++)
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "l"(describe(&s_a[0][2 * step])), "l"(describe(&s_b[0][2 * step])) : "memory");
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#ifdef OPERAND_REUSED
    __syncthreads();
    if (row < 8) s_b[row][chunk] = make_uint4(0, 0, 0, 0);
#endif
#ifdef RESULT_READ_EARLY
    constexpr int LEFT_RUNNING = 1;
#else
    constexpr int LEFT_RUNNING = 0;
#endif
    asm volatile("wgmma.wait_group.sync.aligned %4;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "n"(LEFT_RUNNING) : "memory");

    // A warp holds 16 rows: each lane has a pair of columns in the upper 8, and the same pair in the lower 8.
    const int pair = thread / 32 * 64 + thread % 32;
    c[pair] = make_float2(d[0], d[1]);
    c[pair + 32] = make_float2(d[2], d[3]);
}
