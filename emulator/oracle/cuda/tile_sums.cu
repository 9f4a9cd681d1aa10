// y [blocks, 32] = the column sums of x [16, 32], times the block's number from 1. The two blocks of a cluster each
// fetch half of x for both.
#include "hopper.cuh"

extern "C" __global__ void tile_sums(const __grid_constant__ TensorMap x, int* y) {
    __shared__ alignas(128) int s_x[16][32];
    __shared__ Barrier landed;
    if (threadIdx.x == 0) {
        landed.init(1);
        fence_proxy();
        landed.arrive_expecting(sizeof s_x);
    }
    sync_cluster();
    const int top = 8 * __clusterRelativeBlockRank();
    if (threadIdx.x == 0) multicast_tile(s_x[top], x, 0, top, landed, 0b11);
#ifndef READ_BEFORE_WAIT
    landed.wait(0);
#else
    sync_cluster();
#endif
    int sum = 0;
    for (int row = 0; row < 16; row++) sum += s_x[row][threadIdx.x];
    y[blockIdx.x * 32 + threadIdx.x] = sum * (blockIdx.x + 1);
    sync_cluster();  // No block may leave while its copy is on the way to the other.
}
