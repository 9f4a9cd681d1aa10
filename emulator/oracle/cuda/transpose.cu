// y [width, height] = x [height, width]^T, through 16 by 16 tiles.

#ifndef SHORT_TILE
constexpr int TILE_ROWS = 16;
#else
constexpr int TILE_ROWS = 15;
#endif

extern "C" __global__ void transpose(const float* x, float* y, int height, int width) {
    __shared__ float s_tile[TILE_ROWS][17];
    const int top = blockIdx.y * 16, left = blockIdx.x * 16, i = threadIdx.y, j = threadIdx.x;
#ifndef NO_EDGE_TEST
    if (top + i < height && left + j < width)
#endif
        s_tile[i][j] = x[(top + i) * width + left + j];
#ifndef NO_BARRIER
    __syncthreads();
#endif
#ifndef READS_PADDING
    if (left + i < width && top + j < height) y[(left + i) * height + top + j] = s_tile[j][i];
#else
    if (left + i < width && top + j < height) y[(left + i) * height + top + j] = s_tile[j][i + 1];
#endif
}
