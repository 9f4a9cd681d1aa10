// Single instructions whose results the PTX manual leaves open, to compare the emulator's model of them with a GPU.
// None computes an operation.

#include "tensor_core.cuh"

struct Params {
    const u32* a;
    const u32* b;
    const float* c;
    float* d;
};

DEVICE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// d = INSTRUCTION a, or INSTRUCTION a, b, with a float32 for each thread. `%1` is a, and `%2` is b.
#define APPROXIMATION(NAME, INSTRUCTION)                                                    \
    extern "C" __global__ void probe_##NAME(const Params p) {                               \
        const u32 at = thread_index();                                                      \
        const float a = __uint_as_float(p.a[at]), b = __uint_as_float(p.b[at]);             \
        asm volatile(INSTRUCTION ";" : "=f"(p.d[at]) : "f"(a), "f"(b));                     \
    }
APPROXIMATION(ex2_approx_f32, "ex2.approx.f32 %0, %1")
APPROXIMATION(ex2_approx_ftz_f32, "ex2.approx.ftz.f32 %0, %1")
APPROXIMATION(lg2_approx_f32, "lg2.approx.f32 %0, %1")
APPROXIMATION(rcp_approx_f32, "rcp.approx.f32 %0, %1")
APPROXIMATION(rsqrt_approx_f32, "rsqrt.approx.f32 %0, %1")
APPROXIMATION(sqrt_approx_f32, "sqrt.approx.f32 %0, %1")
APPROXIMATION(sin_approx_f32, "sin.approx.f32 %0, %1")
APPROXIMATION(cos_approx_f32, "cos.approx.f32 %0, %1")
APPROXIMATION(tanh_approx_f32, "tanh.approx.f32 %0, %1")
APPROXIMATION(div_approx_f32, "div.approx.f32 %0, %1, %2")
APPROXIMATION(div_full_f32, "div.full.f32 %0, %1, %2")

// d = a * b + c, with one m16n8k16 for each warp. A thread's fragments are contiguous: 4 words of a, 2 of b, and 4 each
// of c and d.
template <class T> DEVICE void multiply(const Params& p) {
    const u32 at = thread_index();
    const Matrices a = {{p.a[4 * at], p.a[4 * at + 1], p.a[4 * at + 2], p.a[4 * at + 3]}};
    Floats<4> acc = load<4>(p.c + 4 * at);
    mma<T>(acc, a, p.b[2 * at], p.b[2 * at + 1]);
    store(p.d + 4 * at, acc);
}

extern "C" __global__ void probe_mma_bf16(const Params p) { multiply<bf16>(p); }
extern "C" __global__ void probe_mma_fp16(const Params p) { multiply<fp16>(p); }
