// moe/matmul, fp8/matmul, v41/matmul and layer/linear: grouped GEMMs of activations and weights in 16, 8 or 4 bits.
//
//   Bytes     Each used weight once, and the activations from L2 for every 128 weight rows.
//   FLOPs     2 per row, weight row and channel.
//   Limit     Memory while a group has few rows, as in decode; otherwise the tensor cores and the conversion of FP8 and
//             FP4.
//   Schedule  A block computes a 64x128 tile of one group. K blocks of 128 channels pass through a three-stage cp.async
//             pipeline in their storage format, and are converted to 16 bits in registers. A warp converts its 32
//             weight rows once per K block, and skips the 16-row blocks of activations that the group lacks. It holds
//             both the gate and the up row of each of its outputs, so SwiGLU needs no shuffle.
//             Where a dense product has too few tiles for the GPU, several blocks split each one's K, and
//             `matmul_sum` adds their float32 results in order.

#include "gemm.cuh"
#include "gemm_operands.cuh"

constexpr int BLOCK_M = 64;
constexpr int STAGES = 3;
constexpr int MX_BLOCK = 32;  // the side of a block of V4.1's weights
constexpr int THREADS = HALF_N / 16 * WARP;
static_assert(BLOCK_M % 16 == 0, "a tile's rows are whole m16 blocks");
static_assert(HALF_N % 16 == 0, "each warp takes two n8 blocks of each half");
static_assert(STAGES >= 2, "the main loop fills one stage while it reads another");

struct Params : GemmParams {
    u32 splits;        // of K; with more than one, `out` is float32 [rows, groups, splits, columns]
    u32 split_blocks;  // the K blocks of each split but the last
};

// The pipeline's stages that K has blocks for, and then one word for each K block of each row that has its own
// scales.
extern __shared__ __align__(128) char s_dynamic[];

template <class T, class X, class W> struct Matmul {
    static constexpr bool X_HAS_SCALES = X::HAS_BLOCK_SCALES;
    static constexpr int X_BYTES = BLOCK_M * X::ROW_BYTES;
    static constexpr int STAGE_BYTES = X_BYTES + 2 * HALF_N * W::ROW_BYTES;
    static_assert(X_BYTES % 128 == 0 && STAGE_BYTES % 128 == 0,
                  "the swizzle assumes that each operand starts at bank 0");
    static_assert(STAGES * STAGE_BYTES <= SM80_SHARED_BYTES, "the pipeline exceeds an SM's shared memory");

    const Params& p;
    const u32 group;
    const TileRows rows, out_rows;
    const u32 first_block, end_block = min(first_block + p.split_blocks, p.k_blocks);
    const u32 pitch = p.k_blocks | 1;  // odd, so that the scales of eight rows lie in eight banks
    u32* const s_x_scales = reinterpret_cast<u32*>(s_dynamic + min(STAGES, p.k_blocks) * STAGE_BYTES);
    u32* const s_w_scales = s_x_scales + BLOCK_M * pitch;

    Floats<4> acc[BLOCK_M / 16][4] = {};

    // Returns the index, among all groups' weight rows, of the tile's row `row`, and sets whether it exists.
    DEVICE u64 weight_row(u32 row, bool& exists) const {
        const u32 half = row / HALF_N;
        exists = p.half_start(blockIdx.x, p.gated ? 0 : half) + row % HALF_N < p.columns;
        return u64(group) * p.weight_rows() + p.half_start(blockIdx.x, half) + row % HALF_N;
    }

    // Zero-fills what lies past the end of K, and the rows that do not exist.
    template <class Operand, int ROWS, class Locate> DEVICE void fetch(u32 s_rows, u32 k_block, Locate locate) const {
        static_assert(THREADS % Operand::CHUNKS == 0, "a thread copies the same chunk of each of its rows");
        const u32 chunk = threadIdx.x % Operand::CHUNKS;
        const bool is_inside = k_block * BLOCK_K + chunk * (BLOCK_K / Operand::CHUNKS) < p.k;
#pragma unroll 4
        for (u32 row = threadIdx.x / Operand::CHUNKS; row < ROWS; row += THREADS / Operand::CHUNKS) {
            bool exists;
            const char* g_chunk = locate(row, exists) + k_block * Operand::ROW_BYTES + chunk * 16;
            copy_async(s_rows + Operand::offset(row, chunk), g_chunk, exists && is_inside ? 16 : 0);
        }
    }

    // Always commits one group, so that the same number of groups is in flight in every iteration.
    DEVICE void fetch_k_block(u32 k_block) const {
        const u32 s_stage = shared_address(s_dynamic) + k_block % STAGES * STAGE_BYTES;
        if (k_block < end_block) {
            fetch<X, BLOCK_M>(s_stage, k_block, [&](u32 row, bool& exists) {
                exists = row < rows.count;
                return p.x + (rows.first + row * rows.step) * p.x_row_bytes;
            });
            fetch<W, 2 * HALF_N>(s_stage + X_BYTES, k_block, [&](u32 row, bool& exists) {
                return p.w + weight_row(row, exists) * (p.k / (BLOCK_K / W::CHUNKS) * 16);
            });
        }
        commit_copies();
    }

    // One K block needs 4 bytes of each row's scales, which would waste the rest of a sector. So the prologue loads
    // them all.
    template <int ROWS, class Locate>
    DEVICE void fetch_scales(u32* s_scales, const void* g_scales, Locate locate) const {
#pragma unroll 1
        for (u32 row = warp_index(); row < ROWS; row += THREADS / WARP) {
            bool exists;
            const u32* g_row = static_cast<const u32*>(g_scales) + locate(row, exists) * p.k_blocks;
#pragma unroll 1
            for (u32 k_block = lane_index(); k_block < p.k_blocks; k_block += WARP) {
                copy_async<4>(shared_address(s_scales + row * pitch + k_block), g_row + k_block, exists ? 4 : 0);
            }
        }
    }

    // The same for rows of ue8m0 scales, which are whole words only if K is whole K blocks.
    template <int ROWS, class Locate>
    DEVICE void fetch_exponents(u32* s_scales, const void* g_scales, Locate locate) const {
        if (p.k % BLOCK_K == 0) return fetch_scales<ROWS>(s_scales, g_scales, locate);
        const u32 groups = p.k / MX_BLOCK;
#pragma unroll 1
        for (u32 row = warp_index(); row < ROWS; row += THREADS / WARP) {
            bool exists;
            const char* g_row = static_cast<const char*>(g_scales) + locate(row, exists) * groups;
#pragma unroll 1
            for (u32 own = lane_index(); own < p.k_blocks * (BLOCK_K / MX_BLOCK); own += WARP) {
                reinterpret_cast<char*>(s_scales + row * pitch)[own] = exists && own < groups ? g_row[own] : 0;
            }
        }
    }

    // The weights' scale in each half of the tile.
    DEVICE Floats<2> block_scales(u32 k_block) const {
        if (!W::HAS_BLOCK_SCALES) return {{1.0f, 1.0f}};
        return {{p.block_scales(group, blockIdx.x, 0)[k_block], p.block_scales(group, blockIdx.x, 1)[k_block]}};
    }

    DEVICE void accumulate(u32 k_block, const Floats<2>& w_scales) {
        const char* const s_stage = s_dynamic + k_block % STAGES * STAGE_BYTES;
        Fragment weights[4];
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            const u32 row = block / 2 * HALF_N + warp_index() * 16 + block % 2 * 8 + lane_index() / 4;
            const u32* const s_scales = s_w_scales + (W::IS_MX ? row / MX_BLOCK : row) * pitch;
            weights[block] = W::read(s_stage + X_BYTES, row, W::HAS_ROW_SCALES || W::IS_MX ? s_scales[k_block] : 0);
        }
#pragma unroll
        for (int m_block = 0; m_block < BLOCK_M / 16; ++m_block) {
            if (m_block * 16 >= rows.count) break;
            const u32 row = m_block * 16 + lane_index() / 4;
            const Fragment top = X::read(s_stage, row, X::IS_MX ? s_x_scales[row * pitch + k_block] : 0);
            const Fragment bottom = X::read(s_stage, row + 8, X::IS_MX ? s_x_scales[(row + 8) * pitch + k_block] : 0);
            Floats<4> partial[4] = {};
#pragma unroll
            for (int pair = 0; pair < 16; pair += 2) {
                const Matrices x = {{top.pairs[pair], bottom.pairs[pair], top.pairs[pair + 1], bottom.pairs[pair + 1]}};
#pragma unroll
                for (int block = 0; block < 4; ++block) {
                    mma<T>(partial[block], x, weights[block].pairs[pair], weights[block].pairs[pair + 1]);
                }
            }
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const u32* s_scale = s_x_scales + (row + i / 2 % 2 * 8) * pitch + k_block;
                const float x_scale = X_HAS_SCALES ? __uint_as_float(*s_scale) : 1.0f;
                acc[m_block][i / 4][i % 4] += partial[i / 4][i % 4] * (x_scale * w_scales[i / 8]);
            }
        }
    }

    DEVICE void run() {
        const auto x_row = [&](u32 row, bool& exists) {
            exists = row < rows.count;
            return rows.first + row;
        };
        if (X_HAS_SCALES) fetch_scales<BLOCK_M>(s_x_scales, p.x_scales, x_row);
        if constexpr (X::IS_MX) fetch_exponents<BLOCK_M>(s_x_scales, p.x_scales, x_row);
        if constexpr (W::IS_MX) {
            fetch_exponents<2 * HALF_N / MX_BLOCK>(s_w_scales, p.w_scales, [&](u32 block, bool& exists) {
                return weight_row(block * MX_BLOCK, exists) / MX_BLOCK;
            });
        }
        if (W::HAS_ROW_SCALES) {
            fetch_scales<2 * HALF_N>(s_w_scales, p.w_scales,
                                     [&](u32 row, bool& exists) { return weight_row(row, exists); });
        }
#pragma unroll 1
        for (u32 stage = 0; stage < STAGES - 1; ++stage) fetch_k_block(first_block + stage);
#pragma unroll 1
        for (u32 k_block = first_block; k_block < end_block; ++k_block) {
            const Floats<2> w_scales = block_scales(k_block);
            // After the barrier this K block has landed, and the previous one's stage is free.
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fetch_k_block(k_block + STAGES - 1);
            accumulate(k_block, w_scales);
        }
#pragma unroll
        for (int m_block = 0; m_block < BLOCK_M / 16; ++m_block) {
            if (m_block * 16 >= rows.count) break;
            epilogue<2>(p, out_rows, m_block * 16, blockIdx.x, warp_index() * 16, acc[m_block]);
        }
    }
};

// The grid is [column tiles, row tiles, groups * splits], or [column tiles, all groups' row tiles] with `offsets`.
template <class T, class X, class W> DEVICE void matmul(const Params& p) {
    const u32 dense_group = blockIdx.z / p.splits, dense_groups = gridDim.z / p.splits;
    const SegmentTile tile = p.offsets ? find_tile<BLOCK_M>(p.offsets, p.groups, blockIdx.y)
                                       : SegmentTile{dense_group, 0, p.rows, blockIdx.y * BLOCK_M};
    if (!tile.exists()) return;
    const u64 row = tile.start + tile.first;
    const u32 count = tile.size - tile.first;
    const TileRows rows = {row * dense_groups + dense_group, dense_groups, count};
    const TileRows out_rows = {row * gridDim.z + blockIdx.z, gridDim.z, count};
    Matmul<T, X, W>{p, tile.segment, rows, out_rows, blockIdx.z % p.splits * p.split_blocks}.run();
}

#define ENTRY(NAME, T, X, W) \
    extern "C" __global__ void __launch_bounds__(THREADS) matmul_##NAME(const Params p) { matmul<T, X, W>(p); }
#define ENTRIES(T)                                    \
    ENTRY(T##_##T, T, HalfOperand<T>, HalfOperand<T>) \
    ENTRY(T##_e4m3, T, HalfOperand<T>, Fp8Operand<T>)
FOR_HALF_TYPES(ENTRIES)
ENTRY(e4m3_e4m3, bf16, Fp8Operand<bf16>, Fp8Operand<bf16>)
ENTRY(e4m3_e2m1, bf16, Fp8Operand<bf16>, Fp4Operand)

template <class T> struct SumParams {
    const float* partials;  // [rows, splits, columns]
    T* out;                 // [rows, columns]
    u64 out_stride;
    u32 splits, columns;
};

// The grid is [rows, column tiles], and a thread takes 8 columns.
template <class T> DEVICE void matmul_sum(const SumParams<T>& p) {
    const u64 row = blockIdx.x;
    const u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (column >= p.columns) return;
    Floats<8> sum = {};
#pragma unroll 4
    for (u32 split = 0; split < p.splits; ++split) {
        add_scaled(sum, 1.0f, load<8>(p.partials + (row * p.splits + split) * p.columns + column));
    }
    store(p.out + row * p.out_stride + column, sum);
}

#define SUM_ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS) matmul_sum_##T(const SumParams<T> p) { matmul_sum(p); }
FOR_ALL_TYPES(SUM_ENTRY)

ENTRY(mx_mx, bf16, MxFp8Operand, MxFp8Operand)
