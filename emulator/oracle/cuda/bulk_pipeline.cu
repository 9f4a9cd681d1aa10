// y = the running sum of the rows of x [rows, 64]. One warp feeds a ring of two rows with bulk copies, and two warps
// add them up and send each sum off with another.
#include "hopper.cuh"

constexpr int WIDTH = 64, ROW_BYTES = WIDTH * sizeof(int);

__device__ void sync_consumers() { asm volatile("bar.sync 1, %0;" :: "n"(WIDTH) : "memory"); }

extern "C" __global__ void bulk_pipeline(const int* x, int* y, int rows) {
    __shared__ alignas(16) int s_ring[2][WIDTH];
    __shared__ alignas(16) int s_sums[WIDTH];
    __shared__ Barrier full[2], empty[2];
    const int thread = threadIdx.x;
    if (thread < 2) {
        full[thread].init(1);
        empty[thread].init(WIDTH);
        fence_proxy();
    }
    __syncthreads();

    if (thread == WIDTH) {
        for (int row = 0; row < rows; row++) {
            if (row >= 2) empty[row % 2].wait((row / 2 - 1) % 2);
#ifndef TOO_MANY_BYTES
            full[row % 2].arrive_expecting(ROW_BYTES);
#else
            full[row % 2].arrive_expecting(sizeof s_ring);
#endif
            load_bytes(s_ring[row % 2], x + row * WIDTH, ROW_BYTES, full[row % 2]);
        }
    } else if (thread < WIDTH) {
        for (int row = 0, sum = 0; row < rows; row++) {
            full[row % 2].wait(row / 2 % 2);
#ifndef SLOT_FREED_EARLY
            sum += s_ring[row % 2][thread];
            empty[row % 2].arrive();
#else
            empty[row % 2].arrive();
            sum += s_ring[row % 2][thread];
#endif
            s_sums[thread] = sum;
#ifndef NO_PROXY_FENCE
            fence_proxy();
#endif
            sync_consumers();
            if (thread == 0) {
                store_bytes(y + row * WIDTH, s_sums, ROW_BYTES);
#if defined LAST_STORE_ABANDONED
                if (row + 1 < rows) wait_for_stores();
#elif !defined SOURCE_REUSED
                wait_for_stores();
#endif
            }
            sync_consumers();
        }
    }
}
