#include <cstdio>

struct Rows {
  float* values;
  int count;
};
__constant__ float factor;

__global__ void unrelated(float* values) { *values = 0; }

__device__ __forceinline__ void scale_one(float* value) { *value *= factor; }

template <int BLOCK>
__global__ void scale(Rows rows) {
  int at = blockIdx.x * BLOCK + threadIdx.x;
  if (at == 0) printf("scaling %d values\n", rows.count);
  if (at < rows.count) scale_one(rows.values + at);
}

extern "C" int scale_on_gpu(float* values, int count) {
  float three = 3;
  cudaMemcpyToSymbol(factor, &three, sizeof three);
  scale<64><<<(count + 63) / 64, 64>>>({values, count});
  return cudaGetLastError();
}

// With an argument, it scales one value too many, and overlooks the error.
int main(int argc, char**) {
  float* values;
  cudaMalloc(&values, 100 * sizeof(float));
  cudaMemset(values, 0, 100 * sizeof(float));
  scale_on_gpu(values, 99 + argc);
}
