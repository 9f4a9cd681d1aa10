// y = the median of the first lengths[i] values of each row of x [rows, 15]. The array is indexed at run time and
// passed to a real call, so it lives in local memory.

struct Middle { float low, high; };

__device__ __noinline__ void insert(float* sorted, int length, float value) {
    for (; length > 0 && sorted[length - 1] > value; length--) sorted[length] = sorted[length - 1];
    sorted[length] = value;
}

__device__ __noinline__ Middle middle(const float* values, int length) {
    float sorted[15];
    for (int i = 0; i < length; i++) insert(sorted, i, values[i]);
    return {sorted[(length - 1) / 2], sorted[length / 2]};
}

extern "C" __global__ void medians(const float* x, const int* lengths, float* y, int rows) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    const Middle pair = middle(x + row * 15, lengths[row]);
    y[row] = (pair.low + pair.high) / 2;
}
