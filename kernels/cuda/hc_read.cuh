// Shared by hc/pre, hc/post_pre and hc/head: hold a few tokens' streams in shared memory, multiply them by the
// projection, and collapse them into a weighted sum.
#pragma once

#include "async_copy.cuh"
#include "hc_mix.cuh"

constexpr int MAX_TOKENS = 4;  // in a block; each projection weight that is loaded serves them all
constexpr int WARP_ROWS = 4;   // projection rows that a warp works on
constexpr int WARPS = 12;
constexpr int THREADS = WARPS * WARP;
static_assert(MAX_TOKENS <= WARPS, "each token needs a warp for its coefficients");
static_assert(WARPS <= WARP, "one warp reduces all warps' sums of squares");

template <class T> struct ReadParams {
    const T* streams;          // [tokens, 4, hidden]
    const float* projection;   // [rows, 4 * hidden]
    const float* base;         // [rows]
    const float* alpha;
    const float* norm_factor;  // [tokens], or null
    T* out;                    // [tokens, hidden]
    u32 tokens, hidden;
    u32 block_tokens;          // at most MAX_TOKENS, and as many as shared memory holds
    u32 iterations;            // of Sinkhorn; hc/head has none
    float norm_epsilon, hc_epsilon;
};

struct ReadScratch {
    float dots[WARPS][MAX_TOKENS][WARP_ROWS];
    float squares[WARPS][MAX_TOKENS];
    float pre[MAX_TOKENS][STREAMS];
};
static_assert(sizeof(ReadScratch) <= 1024, "the launcher reserves 1 KiB of shared memory beside the streams");

extern __shared__ __align__(16) char s_dynamic[];

// Every thread of the block fills `s_streams`, and calls `project`, then `collapse`. In between, warp t owns token t.
template <class T, int ROWS> struct StreamReader {
    static constexpr int N = VECTOR<T>;
    // Warps that share rows of the projection, and divide its columns.
    static constexpr int SLICES = WARPS / (ROWS / WARP_ROWS);
    static_assert(ROWS % WARP_ROWS == 0, "a warp takes WARP_ROWS whole rows of the projection");
    static_assert(WARPS % (ROWS / WARP_ROWS) == 0, "every group of rows gets the same number of warps");

    const ReadParams<T>& p;
    ReadScratch& scratch;
    T* const s_streams = reinterpret_cast<T*>(s_dynamic);  // [tokens, 4 * hidden]
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u32 width = STREAMS * p.hidden;
    const u32 first_token = blockIdx.x * p.block_tokens;
    const u32 tokens = min(p.block_tokens, p.tokens - first_token);

    DEVICE bool owns_token() const { return warp < tokens; }
    DEVICE u64 own_token() const { return first_token + warp; }

    DEVICE void fetch_streams() const {
        const T* g_streams = p.streams + u64(first_token) * width;
#pragma unroll 1
        for (u32 i = threadIdx.x * N; i < tokens * width; i += THREADS * N) {
            copy_async(shared_address(s_streams + i), g_streams + i);
        }
        commit_copies();
        wait_for_copies<0>();
    }

    DEVICE void sum_squares() const {
#pragma unroll 1
        for (u32 token = 0; token < tokens; ++token) {
            float squares = 0.0f;
#pragma unroll 1
            for (u32 column = threadIdx.x * N; column < width; column += THREADS * N) {
                const Floats<N> x = load<N>(s_streams + token * width + column);
                squares = dot(x, x, squares);
            }
            squares = warp_reduce_sum(squares);
            if (lane == 0) scratch.squares[warp][token] = squares;
        }
    }

    DEVICE void multiply() const {
        const float* g_rows = p.projection + u64(warp / SLICES * WARP_ROWS) * width;
        float dots[MAX_TOKENS][WARP_ROWS] = {};
#pragma unroll 2
        for (u32 column = (warp % SLICES * WARP + lane) * 4; column < width; column += SLICES * WARP * 4) {
            Floats<4> weights[WARP_ROWS];
#pragma unroll
            for (int row = 0; row < WARP_ROWS; ++row) weights[row] = load<4>(g_rows + u64(row) * width + column);
#pragma unroll
            for (int token = 0; token < MAX_TOKENS; ++token) {
                if (token >= tokens) break;
                const Floats<4> x = load<4>(s_streams + token * width + column);
#pragma unroll
                for (int row = 0; row < WARP_ROWS; ++row) {
                    dots[token][row] = dot(x, weights[row], dots[token][row]);
                }
            }
        }
#pragma unroll
        for (int token = 0; token < MAX_TOKENS; ++token) {
            if (token >= tokens) break;
#pragma unroll
            for (int row = 0; row < WARP_ROWS; ++row) {
                const float sum = warp_reduce_sum(dots[token][row]);
                if (lane == 0) scratch.dots[warp][token][row] = sum;
            }
        }
    }

    DEVICE void project() const {
        __syncthreads();
        if (!p.norm_factor) sum_squares();
        multiply();
        __syncthreads();
    }

    // The RMS norm factor of the warp's own token. The whole warp must call it.
    DEVICE float norm_factor() const {
        if (p.norm_factor) return p.norm_factor[own_token()];
        return inverse_rms(warp_reduce_sum(lane < WARPS ? scratch.squares[lane][warp] : 0.0f), width, p.norm_epsilon);
    }

    // alpha * factor * (projection * streams) + base, for one row and the warp's own token.
    DEVICE float logit(u32 row, float alpha, float factor) const {
        float sum = 0.0f;
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            sum += scratch.dots[row / WARP_ROWS * SLICES + slice][warp][row % WARP_ROWS];
        }
        return fmaf(alpha, factor * sum, p.base[row]);
    }

    // Lanes 0 to 3 of each token's warp pass the weights of its streams.
    DEVICE void collapse(float pre) const {
        if (owns_token() && lane < STREAMS) scratch.pre[warp][lane] = pre;
        __syncthreads();
#pragma unroll 1
        for (u32 token = 0; token < tokens; ++token) {
#pragma unroll 1
            for (u32 column = threadIdx.x * N; column < p.hidden; column += THREADS * N) {
                Floats<N> out = {};
#pragma unroll
                for (int stream = 0; stream < STREAMS; ++stream) {
                    const T* s_stream = s_streams + token * width + stream * p.hidden;
                    add_scaled(out, scratch.pre[token][stream], load<N>(s_stream + column));
                }
                store(p.out + u64(first_token + token) * p.hidden + column, out);
            }
        }
    }
};
