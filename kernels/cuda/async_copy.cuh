// cp.async: copies from global to shared memory that bypass registers.
#pragma once

#include "common.cuh"

// Reads `src_size` bytes, and zero-fills the rest. Copies of 4 or 8 bytes pass through L1.
template <int BYTES = 16> DEVICE void copy_async(u32 s_target, const void* g_source, u32 src_size = BYTES) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async copies 4, 8 or 16 bytes");
    const u64 source = __cvta_generic_to_global(g_source);
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(s_target), "l"(source), "r"(src_size) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                     :: "r"(s_target), "l"(source), "r"(src_size), "n"(BYTES) : "memory");
    }
}

// Starts to bring the 128-byte line of `g_source` into L2.
DEVICE void prefetch_line(const void* g_source) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(g_source)));
}

// Closes the group of this thread's copies since the last commit. A group may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest PENDING groups. Other threads see the data after a barrier.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
