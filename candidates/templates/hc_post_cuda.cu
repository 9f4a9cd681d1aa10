// V4's hyper-connection write. One block takes a token.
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

// streams and out: [tokens, N, hidden]. update: [tokens, hidden]. post: [tokens, N]. comb: [tokens, N, N].
template <typename T, int N>
__global__ void write_streams(const T* streams, const T* update, const float* post, const float* comb, T* out,
                              float* norm_factor, int hidden, float epsilon) {
    const size_t token = blockIdx.x;
    float squares = 0;
    for (int channel = threadIdx.x; channel < hidden; channel += THREADS) {
        for (int j = 0; j < N; j++) {
            float sum = post[token * N + j] * float(update[token * hidden + channel]);
            for (int i = 0; i < N; i++) {
                sum += comb[(token * N + i) * N + j] * float(streams[(token * N + i) * hidden + channel]);
            }
            const T rounded = T(sum);
            out[(token * N + j) * hidden + channel] = rounded;
            squares += float(rounded) * float(rounded);
        }
    }
    squares = block_sum(squares);
    if (threadIdx.x == 0) norm_factor[token] = rsqrtf(squares / (N * hidden) + epsilon);
}
