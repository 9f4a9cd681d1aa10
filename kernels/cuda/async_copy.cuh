// cp.async: 16-byte copies from global to shared memory that bypass registers and L1.
#pragma once

#include "common.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Writes zeros, and reads nothing, unless `present`.
DEVICE void copy_async(u32 s_target, const void* g_source, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(s_target), "l"(__cvta_generic_to_global(g_source)), "r"(present ? 16 : 0) : "memory");
}

// Closes the group of this thread's copies since the last commit. A group may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest PENDING groups. Other threads see the data after a barrier.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
