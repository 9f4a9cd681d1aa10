// y = the sum of each row of x, and total = the sum of y. A warp takes a row, 16 bytes a lane where they are aligned.
// The last block to finish adds up the rows.

extern "C" __global__ void row_sums(const int* x, int* y, unsigned* finished, int* total, int width) {
    const int lane = threadIdx.x;
    const int* row = x + blockIdx.x * width;
#ifndef ASSUMES_ALIGNED_ROWS
    const int head = -(blockIdx.x * width) % 4;
#else
    const int head = 0;
#endif
    const int vectors = (width - head) / 4, tail = head + 4 * vectors;
    int sum = (lane < head ? row[lane] : 0) + (tail + lane < width ? row[tail + lane] : 0);
    for (int i = lane; i < vectors; i += 32) {
        const int4 four = reinterpret_cast<const int4*>(row + head)[i];
        sum += four.x + four.y + four.z + four.w;
    }
    sum = __reduce_add_sync(~0u, sum);
    if (lane != 0) return;

#ifndef ASSUMES_ZEROED_OUTPUT
    y[blockIdx.x] = sum;
#else
    y[blockIdx.x] += sum;
#endif
#ifndef NO_FENCE
    __threadfence();
#endif
    if (atomicAdd(finished, 1) != gridDim.x - 1) return;
    __threadfence();
    int all = 0;
    for (int i = 0; i < gridDim.x; i++) all += __ldcg(y + i);
    *total = all;
}
