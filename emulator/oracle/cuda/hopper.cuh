// One function for each Hopper instruction that the kernels here use.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap { u64 opaque[16]; };

__device__ inline u32 shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ inline void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ inline void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

struct Barrier {
    u64 state;

    __device__ void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared(this)) : "memory");
    }

    __device__ void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared(this)), "r"(bytes) : "memory");
    }

    __device__ void wait(u32 parity) {
        for (u32 done = 0; !done;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(done) : "r"(shared(this)), "r"(parity) : "memory");
    }
};

__device__ inline void load_tile(void* s_tile, const TensorMap& map, int column, int row, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(shared(s_tile)), "l"(&map), "r"(column), "r"(row), "r"(shared(&barrier)) : "memory");
}

// The tile and the signal go to the same addresses in each block of the cluster whose bit is set in `blocks`.
__device__ inline void multicast_tile(void* s_tile, const TensorMap& map, int column, int row, Barrier& barrier,
                                      unsigned short blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 :: "r"(shared(s_tile)), "l"(&map), "r"(column), "r"(row), "r"(shared(&barrier)), "h"(blocks)
                 : "memory");
}

__device__ inline void load_bytes(void* s_target, const void* g_source, u32 bytes, Barrier& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared(s_target)), "l"(g_source), "r"(bytes), "r"(shared(&barrier)) : "memory");
}

__device__ inline void store_bytes(void* g_target, const void* s_source, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n cp.async.bulk.commit_group;"
                 :: "l"(g_target), "r"(shared(s_source)), "r"(bytes) : "memory");
}

// Waits until this thread's bulk stores have read their shared memory.
__device__ inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
