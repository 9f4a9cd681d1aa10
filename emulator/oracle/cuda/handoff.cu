// One warp squares each row of x [rows, 32] and hands it to another, which writes it reversed. Named barriers say
// when the slot is full and when it is free.

constexpr int FULL = 1, FREE = 2;

template <int NAME> __device__ void arrive() { asm volatile("bar.arrive %0, 64;" :: "n"(NAME) : "memory"); }
template <int NAME> __device__ void wait() { asm volatile("bar.sync %0, 64;" :: "n"(NAME) : "memory"); }

extern "C" __global__ void handoff(const int* x, int* y, int rows) {
    __shared__ int s_slot[32];
    const int lane = threadIdx.x % 32;
    for (int row = 0; row < rows; row++) {
        if (threadIdx.x < 32) {
#ifndef WAITS_FOR_FIRST_SLOT
            if (row > 0)
#endif
                wait<FREE>();
            s_slot[lane] = x[row * 32 + lane] * x[row * 32 + lane];
            arrive<FULL>();
        } else {
            wait<FULL>();
            y[row * 32 + lane] = s_slot[31 - lane];
            if (row + 1 < rows) arrive<FREE>();
        }
    }
}
