// Hopper's asynchronous units: mbarriers, TMA, and warp specialisation.
#pragma once

#include "cluster.cuh"

constexpr int WARPGROUP = 4 * WARP;
// Two consumer warpgroups compute, and the last warpgroup, the producer, loads.
constexpr int CONSUMERS = 2;
constexpr int SPECIALIZED_THREADS = (CONSUMERS + 1) * WARPGROUP;
static_assert(65536 / SPECIALIZED_THREADS / 8 * 8 == 168, "setmaxnreg below assumes 168 registers a thread at launch");

// A thread starts with 168 registers. The producer keeps PRODUCER of them, and the consumers share the rest.
template <int PRODUCER> DEVICE void warpgroup_reg_dealloc() {
    static_assert(PRODUCER % 8 == 0 && 24 <= PRODUCER && PRODUCER <= 168,
                  "setmaxnreg takes a multiple of 8 from 24 up");
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER));
}
template <int PRODUCER> DEVICE void warpgroup_reg_alloc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"((3 * 168 - PRODUCER) / CONSUMERS / 8 * 8));
}

// Named barriers. __syncthreads uses barrier 0.
DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" :: "n"(CONSUMERS * WARPGROUP) : "memory"); }
DEVICE void sync_warpgroup(u32 index) { asm volatile("bar.sync %0, %1;" :: "r"(2 + index), "n"(WARPGROUP) : "memory"); }

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier. Phases count from 0. A wait for phase -1 returns at once, so an empty pipeline needs no first round of
// arrivals.
struct Barrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
    }
    // One arrival for a warp that has just waited for its wgmma, and so has converged.
    DEVICE void arrive_as_warp() {
        if (lane_index() == 0) arrive();
    }
    // The same for this barrier's twin in each of the cluster's first BLOCKS blocks.
    template <int BLOCKS> DEVICE void arrive_in_cluster_as_warp() {
        if (lane_index() >= BLOCKS) return;
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(address_in(lane_index(), this)) : "memory");
    }
    // An arrival that also holds the phase open until this thread's cp.async copies have landed.
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(shared_address(this)) : "memory");
        arrive();
    }
    DEVICE void arrive_expect_tx(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared_address(this)), "r"(bytes) : "memory");
    }
    DEVICE void wait(u32 phase) {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
                     :: "r"(shared_address(this)), "r"(phase % 2) : "memory");
    }
};

// The full and empty barriers of one pipeline stage. `use` counts from 0 how often the stage has been filled.
struct PipelineStage {
    Barrier full, empty;

    DEVICE void init(u32 producer_arrivals, u32 consumer_arrivals) {
        full.init(producer_arrivals);
        empty.init(consumer_arrivals);
    }
    DEVICE void acquire(u32 use) { empty.wait(use - 1); }
    // For a producer of one thread: waits until the stage is empty, and announces the bytes that TMA will bring.
    DEVICE void acquire_expect_tx(u32 use, u32 bytes) {
        acquire(use);
        full.arrive_expect_tx(bytes);
    }
};

struct alignas(64) TensorMap { u64 opaque[16]; };
static_assert(sizeof(TensorMap) == 128, "the launcher passes a CUtensorMap");

// Loads a box of 128-byte rows with the 128-byte swizzle. TMA zero-fills what lies outside the tensor.
DEVICE void tma_load(void* s_box, const TensorMap& map, int column, int row, int plane, Barrier& full_barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(shared_address(s_box)), "l"(&map), "r"(column), "r"(row), "r"(plane),
                    "r"(shared_address(&full_barrier)) : "memory");
}

// The same into each of the cluster's first BLOCKS blocks, at the same address. Each block's barrier counts the bytes.
template <int BLOCKS>
DEVICE void tma_multicast(void* s_box, const TensorMap& map, int column, int row, int plane, Barrier& full_barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(shared_address(s_box)), "l"(&map), "r"(column), "r"(row), "r"(plane),
                    "r"(shared_address(&full_barrier)), "h"(static_cast<unsigned short>((1 << BLOCKS) - 1)) : "memory");
}

// Starts to bring `bytes`, a multiple of 16, from memory into L2.
DEVICE void bulk_prefetch(const void* g_source, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :: "l"(__cvta_generic_to_global(g_source)), "r"(bytes) : "memory");
}

DEVICE void bulk_load(void* s_target, const void* g_source, u32 bytes, Barrier& full_barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(s_target)), "l"(__cvta_generic_to_global(g_source)), "r"(bytes),
                    "r"(shared_address(&full_barrier)) : "memory");
}

// ROWS rows of 128 bytes, as TMA lays them out: chunk c of row r is at c ^ r % 8.
template <int ROWS> struct alignas(1024) Box {
    static_assert(ROWS % 8 == 0, "the 128-byte swizzle repeats every 8 rows");
    static_assert(ROWS <= 256, "a TMA box has at most 256 rows");
    Words<4> chunks[ROWS][8];

    DEVICE Words<4>& chunk(u32 row, u32 index) { return chunks[row][index ^ row % 8]; }
};

// Zeroes the rows past a sequence's end, which TMA loads too. A probability of 0 would not cancel a NaN in them.
template <int BOXES, int THREADS, int ROWS> DEVICE void clear_rows(Box<ROWS>* s_boxes, u32 first_row) {
    static_assert(THREADS % 8 == 0, "eight threads clear each row");
#pragma unroll 1
    for (u32 row = first_row + threadIdx.x % THREADS / 8; row < ROWS; row += THREADS / 8) {
#pragma unroll
        for (int box = 0; box < BOXES; ++box) s_boxes[box].chunks[row][threadIdx.x % 8] = {};
    }
}

// Runs `Kernel::produce` in the last warpgroup, and `Kernel::consume` in the others. The blocks of a cluster start and
// end together, since they arrive on each other's barriers.
template <class Kernel, bool IN_CLUSTER = false, class Params> DEVICE void run_warp_specialized(const Params& p) {
    static_assert(sizeof(typename Kernel::Shared) <= SM90_SHARED_BYTES, "the pipeline exceeds an SM's shared memory");
    extern __shared__ __align__(1024) char s_dynamic[];
    auto& shared = *reinterpret_cast<typename Kernel::Shared*>(s_dynamic);
    if (threadIdx.x == 0) {
        shared.init();
        fence_async_proxy();
    }
    if constexpr (IN_CLUSTER) sync_cluster();
    else __syncthreads();
    const u32 warpgroup = uniform(threadIdx.x / WARPGROUP);
    if (warpgroup == CONSUMERS) {
        warpgroup_reg_dealloc<Kernel::PRODUCER_REGISTERS>();
        Kernel{p, shared}.produce();
    } else {
        warpgroup_reg_alloc<Kernel::PRODUCER_REGISTERS>();
        Kernel{p, shared}.consume(warpgroup);
    }
    if constexpr (IN_CLUSTER) sync_cluster();
}

// TMA needs only one warp of the producer.
DEVICE bool is_tma_warp() { return warp_index() == CONSUMERS * WARPGROUP / WARP; }

// A consumer warp's first row among its warpgroup's 64.
DEVICE u32 warp_row() { return warp_index() % 4 * 16; }
