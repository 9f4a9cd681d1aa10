// moe/matmul on Hopper, for FP8 activations and weights.
//
//   Bytes     Each used weight once. One K block of a full tile takes 48 KiB from L2 for 8.4 MFLOP.
//   FLOPs     2 per row, weight row and channel, with a group's rows rounded up to 64.
//   Limit     Memory while a group has few rows, as in decode; otherwise the tensor cores.
//   Schedule  A persistent kernel: one block per SM loops over 256x128 tiles, so the next tile's loads overlap this
//             one's epilogue. TMA fills a four-stage pipeline, and skips the 64-row blocks that a group lacks. Each
//             consumer takes two of those. FP8 wgmma accumulates in only 14 bits, so every K block starts from zero and
//             is promoted to a float32 accumulator, as in DeepGEMM, while the other consumer multiplies.

#include "gemm.cuh"
#include "wgmma.cuh"

constexpr int WGMMA_M = 64;
constexpr int CONSUMER_M_BLOCKS = 2;
constexpr int BLOCK_M = CONSUMERS * CONSUMER_M_BLOCKS * WGMMA_M;
constexpr int STAGES = 4;
constexpr int BLOCKS = 2 * HALF_N / 8;
static_assert(WGMMA_M == 64, "wgmma has M = 64");
static_assert(HALF_N == WGMMA_M, "the launcher encodes both tensor maps with boxes of 64 rows");
static_assert(BLOCK_K == sizeof(Box<8>) / 8, "a K block of e4m3 must be as wide as the 128-byte swizzle");
static_assert((CONSUMER_M_BLOCKS + 1) * BLOCKS * 4 < 240, "the accumulators must fit a consumer's 240 registers");

struct Params {
    TensorMap x;  // [1, rows, K], in boxes of 64 rows
    TensorMap w;  // [groups, weight rows, K], likewise
    GemmParams gemm;
};

struct Matmul {
    static constexpr int PRODUCER_REGISTERS = 24;

    struct Shared {
        Box<WGMMA_M> x[STAGES][BLOCK_M / WGMMA_M];
        Box<2 * HALF_N> w[STAGES];
        PipelineStage stages[STAGES];

        DEVICE void init() {
#pragma unroll
            for (auto& stage : stages) stage.init(1, 4 * CONSUMERS);
        }
    };
    static_assert(sizeof(Shared) <= sizeof(Shared::x) + sizeof(Shared::w) + 1024,
                  "the launcher adds 1 KiB for barriers");

    const Params& params;
    Shared& shared;
    const GemmParams& p = params.gemm;

    // Calls work(group, rows, column tile) for each of this block's tiles. Consecutive tiles share their rows in L2.
    template <class Work> DEVICE void for_each_tile(Work work) const {
        const u32 column_tiles = ceil_div(p.columns, p.tile_columns());
#pragma unroll 1
        for (u32 index = blockIdx.x; index < (p.rows / BLOCK_M + p.groups) * column_tiles; index += gridDim.x) {
            const SegmentTile tile = find_tile<BLOCK_M>(p.offsets, p.groups, index / column_tiles);
            if (!tile.exists()) continue;
            work(tile.segment, TileRows{tile.start + tile.first, 1, min(tile.size - tile.first, BLOCK_M)},
                 index % column_tiles);
        }
    }

    DEVICE void produce() const {
        if (!is_tma_warp()) return;
        u32 count = 0;
        for_each_tile([&](u32 group, TileRows rows, u32 column_tile) {
            const u32 m_blocks = ceil_div(rows.count, WGMMA_M);
#pragma unroll 1
            for (u32 k_block = 0; k_block < p.k_blocks && lane_index() == 0; ++k_block, ++count) {
                const u32 stage = count % STAGES;
                Barrier& full_barrier = shared.stages[stage].full;
                shared.stages[stage].acquire_expect_tx(count / STAGES,
                                                       sizeof shared.w[0] + m_blocks * sizeof shared.x[0][0]);
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    tma_load(shared.w[stage].chunks[half * HALF_N], params.w, k_block * BLOCK_K,
                             p.half_start(column_tile, half), group, full_barrier);
                }
#pragma unroll 1
                for (u32 m_block = 0; m_block < m_blocks; ++m_block) {
                    tma_load(&shared.x[stage][m_block], params.x, k_block * BLOCK_K, rows.first + m_block * WGMMA_M, 0,
                             full_barrier);
                }
            }
        });
    }

    DEVICE void consume(u32 consumer) const {
        u32 count = 0;
        for_each_tile([&](u32 group, TileRows rows, u32 column_tile) {
            const float* g_w_scales[2] = {p.block_scales(group, column_tile, 0), p.block_scales(group, column_tile, 1)};
            const float* g_x_scales = p.x_scales + rows.first * p.k_blocks;
            Floats<4> acc[CONSUMER_M_BLOCKS][BLOCKS] = {};
#pragma unroll 1
            for (u32 k_block = 0; k_block < p.k_blocks; ++k_block, ++count) {
                const u32 stage = count % STAGES;
                const float w_scales[2] = {g_w_scales[0][k_block], g_w_scales[1][k_block]};
                shared.stages[stage].full.wait(count / STAGES);
#pragma unroll
                for (int own = 0; own < CONSUMER_M_BLOCKS; ++own) {
                    const u32 m_block = own * CONSUMERS + consumer;
                    const u32 row = m_block * WGMMA_M + warp_row() + lane_index() / 4;
                    if (m_block * WGMMA_M >= rows.count) break;
                    // Rows past the group's end are never stored.
                    const float x_scales[2] = {
                        row < rows.count ? g_x_scales[row * p.k_blocks + k_block] : 0.0f,
                        row + 8 < rows.count ? g_x_scales[(row + 8) * p.k_blocks + k_block] : 0.0f};
                    Floats<4> partial[BLOCKS];
                    run_wgmma([&] {
                        wgmma_boxes<e4m3>(partial, shared.x[stage][m_block], 0, shared.w[stage], false);
                    }, partial);
#pragma unroll
                    for (int i = 0; i < 4 * BLOCKS; ++i) {
                        const float scale = x_scales[i / 2 % 2] * w_scales[i / (2 * BLOCKS)];
                        acc[own][i / 4][i % 4] += partial[i / 4][i % 4] * scale;
                    }
                }
                __syncwarp();  // a warp without rows has run no wgmma, and none of its lanes may still be waiting
                shared.stages[stage].empty.arrive_as_warp();
            }
#pragma unroll
            for (int own = 0; own < CONSUMER_M_BLOCKS; ++own) {
                const u32 row = (own * CONSUMERS + consumer) * WGMMA_M + warp_row();
                if (row < rows.count) epilogue<BLOCKS / 2>(p, rows, row, column_tile, 0, acc[own]);
            }
        });
    }
};

extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1)
    matmul_sm90a_e4m3(const __grid_constant__ Params p) {
    run_warp_specialized<Matmul>(p);
}
