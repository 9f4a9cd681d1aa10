// Two values an instruction: sums = max(a b + a, 0) in float16, and rounded = a as e4m3 and back.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

extern "C" __global__ void packed_halves(const half2* a, const half2* b, half2* sums, half2* rounded) {
    const int at = threadIdx.x;
    sums[at] = __hfma2_relu(a[at], b[at], a[at]);
    rounded[at] = half2(__nv_fp8x2_e4m3(a[at]));
}
