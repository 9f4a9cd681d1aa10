// c [128, 8] = 1 + a [128, 16] b [8, 16]^T, in tensor memory.
#include "blackwell.cuh"

extern "C" __global__ void tensor_tile(const uint4* a, const uint4* b, float4* c) {
    __shared__ alignas(128) uint4 s_a[2][128];
    __shared__ alignas(128) uint4 s_b[2][8];
    __shared__ u32 s_start;
    __shared__ Barrier done;
    const int thread = threadIdx.x, warp = thread / 32;
    if (warp == 0) {
#ifdef PERMIT_GIVEN_UP
        asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
#endif
        asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;" :: "r"(shared(&s_start)) : "memory");
    }
    if (thread == 0) done.init(1);
    for (int chunk = 0; chunk < 2; chunk++) s_a[chunk][thread] = a[2 * thread + chunk];
    if (thread < 16) s_b[thread % 2][thread / 2] = b[thread];
#ifndef NO_PROXY_FENCE
    fence_proxy();
#endif
    __syncthreads();

#if defined(PAST_ALLOCATION)
    const u32 sums = s_start + 32;
#else
    const u32 sums = s_start + 24;
#endif
#ifdef WRONG_LANES
    const u32 own = sums + ((3 - warp) * 32 << 16);
#else
    const u32 own = sums + (warp * 32 << 16);
#endif
#ifndef SUMS_NOT_SET
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %1, %1, %1, %1, %1, %1, %1};" :: "r"(own), "f"(1.0f));
#endif
#ifndef NO_STORE_WAIT
    asm volatile("tcgen05.wait::st.sync.aligned;");
#endif
    __syncthreads();
    if (thread == 0) {
        asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, 1;" :: "r"(sums), "l"(describe(s_a)), "l"(describe(s_b)), "r"(shape(128, 8)) : "memory");
#ifndef NO_COMMIT
        asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" :: "r"(shared(&done)) : "memory");
#endif
    }
    __syncthreads();
#ifdef OPERAND_REUSED
    s_a[1][thread] = make_uint4(0, 0, 0, 0);
#endif
#ifndef READ_BEFORE_WAIT
    done.wait(0);
#endif

    float4 low, high;
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];" : "=f"(low.x), "=f"(low.y), "=f"(low.z), "=f"(low.w), "=f"(high.x), "=f"(high.y), "=f"(high.z), "=f"(high.w) : "r"(own));
#ifndef NO_LOAD_WAIT
    asm volatile("tcgen05.wait::ld.sync.aligned;");
#endif
    __syncthreads();
#ifndef NO_DEALLOC
    if (warp == 0) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(s_start) : "memory");
#endif
    c[2 * thread] = low;
    c[2 * thread + 1] = high;
}
