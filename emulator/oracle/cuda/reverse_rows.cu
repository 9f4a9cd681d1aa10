// Reverses each row of x [rows, 256], while cp.async fetches the next.

#ifndef ONE_GROUP_SHORT
constexpr int LEFT_RUNNING = 1;
#else
constexpr int LEFT_RUNNING = 2;
#endif

extern "C" __global__ void reverse_rows(const int4* x, int4* y, int rows) {
    __shared__ int4 s_rows[2][64];
    const int thread = threadIdx.x;
    const auto fetch = [&](int row) {
        const unsigned target = __cvta_generic_to_shared(&s_rows[row % 2][thread]);
        if (row < rows)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :: "r"(target), "l"(x + row * 64 + thread) : "memory");
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    fetch(0);
    for (int row = 0; row < rows; row++) {
        fetch(row + 1);
        asm volatile("cp.async.wait_group %0;" :: "n"(LEFT_RUNNING) : "memory");
        __syncthreads();
        const int4 four = s_rows[row % 2][63 - thread];
        y[row * 64 + thread] = make_int4(four.w, four.z, four.y, four.x);
        __syncthreads();
    }
}
