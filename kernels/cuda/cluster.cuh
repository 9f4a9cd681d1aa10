// Hopper's clusters: blocks that run at the same time, and reach each other's shared memory.
#pragma once

#include "common.cuh"

// A barrier of all threads of the cluster. A block must not end while another may still reach its shared memory.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_cluster() {
    arrive_in_cluster();
    wait_for_cluster();
}

// The address, in the cluster's window, of block `rank`'s copy of something in shared memory.
DEVICE u32 address_in(u32 rank, const void* s_own) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(s_own)), "r"(rank));
    return address;
}

DEVICE void store_in(u32 rank, u32* s_own, u32 value) {
    asm volatile("st.shared::cluster.u32 [%0], %1;" :: "r"(address_in(rank, s_own)), "r"(value) : "memory");
}
