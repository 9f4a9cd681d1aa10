// c [32, 32] = a [32, 32] b [32, 32] through NVIDIA's wmma header, a warp for each tile.
// The build defines the tile's sizes, the types STORED, OPERAND and SUM, and the orders A_ORDER and B_ORDER.
#include <cuda_bf16.h>
#include <mma.h>

using namespace nvcuda::wmma;

constexpr int SIDE = 32;

__device__ int offset(row_major*, int row, int column) { return row * SIDE + column; }
__device__ int offset(col_major*, int row, int column) { return column * SIDE + row; }

extern "C" __global__ void wmma_matmul(const STORED* a, const STORED* b, SUM* c) {
    __shared__ alignas(32) STORED s_b[SIDE * SIDE];
    for (int i = threadIdx.x; i < SIDE * SIDE; i += blockDim.x) s_b[i] = b[i];
    __syncthreads();

    const int warp = threadIdx.x / 32, top = warp / (SIDE / TILE_N) * TILE_M, left = warp % (SIDE / TILE_N) * TILE_N;
    fragment<matrix_a, TILE_M, TILE_N, TILE_K, OPERAND, A_ORDER> r_a;
    fragment<matrix_b, TILE_M, TILE_N, TILE_K, OPERAND, B_ORDER> r_b;
    fragment<accumulator, TILE_M, TILE_N, TILE_K, SUM> r_c;
    fill_fragment(r_c, 0);
    for (int depth = 0; depth < SIDE; depth += TILE_K) {
        load_matrix_sync(r_a, a + offset(static_cast<A_ORDER*>(nullptr), top, depth), SIDE);
        load_matrix_sync(r_b, s_b + offset(static_cast<B_ORDER*>(nullptr), depth, left), SIDE);
        mma_sync(r_c, r_a, r_b, r_c);
    }
    store_matrix_sync(c + top * SIDE + left, r_c, SIDE, mem_row_major);
}
