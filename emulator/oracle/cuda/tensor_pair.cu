// c [128, 16] = a [128, 16] b [16, 16]^T, by a pair of blocks. Each brings half of the rows of a and of b.
#include "blackwell.cuh"

extern "C" __global__ void tensor_pair(const uint4* a, const uint4* b, float4* c) {
    __shared__ alignas(128) uint4 s_a[2][64];
    __shared__ alignas(128) uint4 s_b[2][8];
    __shared__ u32 s_start;
    __shared__ Barrier done;
    const int thread = threadIdx.x, warp = thread / 32, rank = blockIdx.x;
#ifndef PEER_NOT_STARTED
    sync_cluster();
#endif
    if (warp == 0) asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], 32;" :: "r"(shared(&s_start)) : "memory");
    if (thread == 0) done.init(1);
#ifdef PEER_OPERAND_LATE
    sync_cluster();
#endif
    s_a[thread % 2][thread / 2] = a[128 * rank + thread];
    if (thread < 16) s_b[thread % 2][thread / 2] = b[16 * rank + thread];
    fence_proxy();
#ifdef PEER_OPERAND_LATE
    __syncthreads();
#else
    sync_cluster();
#endif

    if (rank == 0 && thread == 0) {
        asm volatile("tcgen05.mma.cta_group::2.kind::f16 [%0], %1, %2, %3, 0;" :: "r"(s_start), "l"(describe(s_a)), "l"(describe(s_b)), "r"(shape(128, 16)) : "memory");
        asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" :: "r"(shared(&done)), "h"(short(3)) : "memory");
    }
    done.wait(0);

    // The upper 64 lanes have the right half of the columns.
    float4 low, high;
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];" : "=f"(low.x), "=f"(low.y), "=f"(low.z), "=f"(low.w), "=f"(high.x), "=f"(high.y), "=f"(high.z), "=f"(high.w) : "r"(s_start + (warp * 32 << 16)));
    float4* half_row = c + 4 * (64 * rank + thread % 64) + 2 * (thread / 64);
    half_row[0] = low;
    half_row[1] = high;
    sync_cluster();
#ifdef ONE_BLOCK_FREES
    if (rank == 1) return;
#endif
    if (warp == 0) asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, 32;" :: "r"(s_start) : "memory");
}
