// Scales, adds the residual, and normalises the sum before it is rounded. One block takes a token.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int THREADS = 256;

__device__ float block_sum(float value) {
    __shared__ float of_warp[THREADS / 32];
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0;
    for (float part : of_warp) sum += part;
    return sum;
}

// The elements from one row to the next.
struct Strides {
    long long x, residual, out, residual_out;
};

template <typename T>
__global__ void add_norm(const T* x, const T* residual, const T* weight, T* out, T* residual_out, Strides strides,
                         int hidden, float x_scale, float residual_scale, float epsilon) {
    const int token = blockIdx.x;
    auto total = [&](int channel) {
        return residual_scale * float(residual[token * strides.residual + channel]) +
               x_scale * float(x[token * strides.x + channel]);
    };
    float squares = 0;
    for (int channel = threadIdx.x; channel < hidden; channel += THREADS) squares += total(channel) * total(channel);
    const float factor = rsqrtf(block_sum(squares) / hidden + epsilon);
    for (int channel = threadIdx.x; channel < hidden; channel += THREADS) {
        out[token * strides.out + channel] = T(total(channel) * factor * float(weight[channel]));
        residual_out[token * strides.residual_out + channel] = T(total(channel));
    }
}
