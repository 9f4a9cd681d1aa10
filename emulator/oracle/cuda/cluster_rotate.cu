// Each block reads its right neighbour's row of x [blocks, 64] from that block's shared memory, and adds its sum
// to a counter in the first block of the cluster.
#include "hopper.cuh"

template <class T> __device__ T* in_block(T* s_pointer, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(s_pointer, rank));
}

extern "C" __global__ void cluster_rotate(const int* x, int* y, int* totals) {
    __shared__ int s_row[64], s_total;
    const int rank = __clusterRelativeBlockRank(), at = blockIdx.x * 64 + threadIdx.x;
    if (threadIdx.x == 0) s_total = 0;
    sync_cluster();
    s_row[threadIdx.x] = x[at];
#ifndef BLOCK_BARRIER_ONLY
    sync_cluster();
#else
    __syncthreads();
#endif
#ifdef NEIGHBOUR_LEAVES
    if (rank == 1) return;
#endif
    const int value = in_block(s_row, (rank + 1) % __clusterSizeInBlocks())[threadIdx.x];
    y[at] = value;
    atomicAdd(in_block(&s_total, 0), value);
    sync_cluster();
    if (rank == 0 && threadIdx.x == 0) totals[__clusterIdx().x] = s_total;
}
