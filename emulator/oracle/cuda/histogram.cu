// Counts the bytes of x by their upper five bits. Lanes with the same bin send one atomic between them.

extern "C" __global__ void histogram(const unsigned char* x, int* counts, int length) {
    __shared__ int s_counts[32];
    if (threadIdx.x < 32) s_counts[threadIdx.x] = 0;
    __syncthreads();
    for (int first = blockIdx.x * blockDim.x; first < length; first += gridDim.x * blockDim.x) {
        const int at = first + threadIdx.x;
        const unsigned present = __ballot_sync(~0u, at < length);
        if (at >= length) continue;
        const int bin = x[at] / 8;
        const unsigned peers = __match_any_sync(present, bin);
        if (threadIdx.x % 32 == __ffs(peers) - 1) atomicAdd(&s_counts[bin], __popc(peers));
    }
    __syncthreads();
#ifndef PLAIN_GLOBAL_ADD
    if (threadIdx.x < 32) atomicAdd(&counts[threadIdx.x], s_counts[threadIdx.x]);
#else
    if (threadIdx.x < 32) counts[threadIdx.x] += s_counts[threadIdx.x];
#endif
}
