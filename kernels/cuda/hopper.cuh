// Hopper's asynchronous units: mbarriers, TMA, and a block whose warpgroups have different jobs.
#pragma once

#include "common.cuh"

constexpr int WARPGROUP = 4 * WARP;
// Two warpgroups compute, and the last one loads.
constexpr int CONSUMERS = 2;
constexpr int SPECIALIZED_THREADS = (CONSUMERS + 1) * WARPGROUP;

// A thread starts with 168 registers. The producer keeps PRODUCER of them, and the consumers share the rest.
template <int PRODUCER> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER));
}
template <int PRODUCER> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"((3 * 168 - PRODUCER) / CONSUMERS / 8 * 8));
}

// Barrier 0 is the block's.
DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" :: "n"(CONSUMERS * WARPGROUP) : "memory"); }
DEVICE void sync_warpgroup(u32 index) { asm volatile("bar.sync %0, %1;" :: "r"(2 + index), "n"(WARPGROUP) : "memory"); }

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Its phases count from 0. Waiting for phase -1 returns at once, so an empty ring needs no first round of arrivals.
struct Barrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
    }
    // For a warp that has just waited for its wgmma, and so is together.
    DEVICE void arrive_as_warp() {
        if (lane_index() == 0) arrive();
    }
    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared_address(this)), "r"(bytes) : "memory");
    }
    DEVICE void wait(u32 phase) {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
                     :: "r"(shared_address(this)), "r"(phase % 2) : "memory");
    }
};

// Hands a buffer from the producer to the consumers and back. `use` counts the buffer's fillings from 0.
struct Handover {
    Barrier full, empty;

    DEVICE void init(u32 filling_arrivals, u32 reading_warps) {
        full.init(filling_arrivals);
        empty.init(reading_warps);
    }
    DEVICE void wait_until_free(u32 use) { empty.wait(use - 1); }
    // For a producer that is one thread.
    DEVICE void start_filling(u32 use, u32 bytes) {
        wait_until_free(use);
        full.arrive_expecting(bytes);
    }
};

struct alignas(64) TensorMap { u64 opaque[16]; };

// A box whose rows are 128 bytes, swizzled. What lies outside the tensor arrives as zeros.
DEVICE void load_box(void* s_box, const TensorMap& map, int column, int row, int plane, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(shared_address(s_box)), "l"(&map), "r"(column), "r"(row), "r"(plane),
                    "r"(shared_address(&landed)) : "memory");
}

DEVICE void load_bytes(void* s_target, const void* g_source, u32 bytes, Barrier& landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(s_target)), "l"(__cvta_generic_to_global(g_source)), "r"(bytes),
                    "r"(shared_address(&landed)) : "memory");
}

// ROWS rows of 128 bytes, as TMA lays them out: chunk c of row r is at c ^ r % 8.
template <int ROWS> struct alignas(1024) Box {
    Words<4> chunks[ROWS][8];

    DEVICE Words<4>& chunk(u32 row, u32 index) { return chunks[row][index ^ row % 8]; }
};

// TMA also brings the rows that follow a sequence, and a weight of 0 would not cancel a NaN in them.
template <int BOXES, int THREADS, int ROWS> DEVICE void clear_rows(Box<ROWS>* s_boxes, u32 first_row) {
#pragma unroll 1
    for (u32 row = first_row + threadIdx.x % THREADS / 8; row < ROWS; row += THREADS / 8) {
#pragma unroll
        for (int box = 0; box < BOXES; ++box) s_boxes[box].chunks[row][threadIdx.x % 8] = {};
    }
}

// Runs `Kernel::produce` in the last warpgroup, and `Kernel::consume` in the others.
template <class Kernel, class Params> DEVICE void run_specialized(const Params& p) {
    extern __shared__ __align__(1024) char s_dynamic[];
    auto& shared = *reinterpret_cast<typename Kernel::Shared*>(s_dynamic);
    if (threadIdx.x == 0) {
        shared.init();
        fence_async_proxy();
    }
    __syncthreads();
    // The shuffle shows the compiler that a warp takes one side of the branch.
    const u32 warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == CONSUMERS) {
        give_up_registers<Kernel::PRODUCER_REGISTERS>();
        Kernel{p, shared}.produce();
    } else {
        take_registers<Kernel::PRODUCER_REGISTERS>();
        Kernel{p, shared}.consume(warpgroup);
    }
}

// TMA needs only one warp of the producer.
DEVICE bool is_loading_warp() { return warp_index() == CONSUMERS * WARPGROUP / WARP; }

// A consumer warp's first row among its warpgroup's 64.
DEVICE u32 warp_row() { return warp_index() % 4 * 16; }
