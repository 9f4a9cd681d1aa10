// Counts each number's Collatz steps, so that lanes leave the loop at different times. Then each warp packs its
// odd counts to the front of its part of `packed`, and its even counts behind them.

extern "C" __global__ void collatz(const int* x, int* packed) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x, lane = at % 32;
#ifndef NEVER_ENDS
    constexpr unsigned long long LAST = 1;
#else
    constexpr unsigned long long LAST = 0;
#endif
    int steps = 0;
    for (unsigned long long n = x[at]; n != LAST; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    const unsigned odd = __ballot_sync(~0u, steps % 2), earlier = (1u << lane) - 1;
    packed[at - lane + (steps % 2 ? __popc(odd & earlier) : __popc(odd) + __popc(~odd & earlier))] = steps;
}
