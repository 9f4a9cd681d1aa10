// Each block reverses its row of x. Its warps exchange values through global memory alone.

extern "C" __global__ void reverse_in_place(float* x) {
    float* row = x + blockIdx.x * blockDim.x;
    const float value = row[blockDim.x - 1 - threadIdx.x];
#ifndef NO_BARRIER
    __syncthreads();
#endif
    row[threadIdx.x] = value;
}
