// Each thread evaluates a binary tree of its own height over its row of `x`, by recursion. The operation at each node
// is a virtual function of an object on that call's stack, and each leaf goes through a table of function pointers.

struct Operands {
    unsigned left, right;
};

struct Operation {
    __device__ virtual unsigned apply(Operands operands) const = 0;
};

struct Blend : Operation {
    unsigned weight;
    __device__ explicit Blend(unsigned weight) : weight(weight) {}
    __device__ unsigned apply(Operands operands) const override { return weight * operands.left + operands.right; }
};

struct Difference : Operation {
    __device__ unsigned apply(Operands operands) const override { return operands.left - operands.right; }
};

__device__ unsigned square(unsigned value) { return value * value; }
__device__ unsigned invert(unsigned value) { return ~value; }
__device__ unsigned (*leaves[2])(unsigned) = {square, invert};

// `row` has 2^height values. `outer` is the operation of the node above.
__device__ __noinline__ unsigned evaluate(const unsigned* row, int height, const Operation& outer) {
#ifndef NO_BASE_CASE
    if (height == 0) return outer.apply({leaves[row[0] % 2](row[0]), 1});
#else
    if (height == 1000) return 0;
#endif
    const Blend blend(height + 2);
    const Difference difference;
    const Operation& own = row[0] % 3 ? static_cast<const Operation&>(blend) : difference;
    const unsigned left = evaluate(row, height - 1, own);
    return own.apply({left, evaluate(row + (1 << height) / 2, height - 1, own)});
}

extern "C" __global__ void expression_trees(const unsigned* x, unsigned* y) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    y[at] = evaluate(x + 16 * at, at % 5, Difference());
}
