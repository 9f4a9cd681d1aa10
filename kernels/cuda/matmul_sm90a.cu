// moe/matmul on Hopper, for FP8 activations and weights.
//
//   Bytes     Each used weight once. One K block of a full tile takes 32 KiB from L2 for 8.4 MFLOP.
//   FLOPs     2 per row, weight row and channel, with a group's rows rounded up to 64.
//   Limit     Memory while a group has few rows, as in decode; otherwise the tensor cores.
//   Schedule  A persistent kernel: one block per SM loops over 256x128 tiles, so the next tile's loads overlap this
//             one's epilogue. The two blocks of a cluster take tiles with the same rows, and each loads half of those
//             for both. TMA fills a four-stage pipeline, and skips the 64-row blocks that a group lacks. Each consumer
//             takes two of those. FP8 wgmma accumulates in only 14 bits, so every K block starts from zero and is
//             promoted to a float32 accumulator, as in DeepGEMM, while the other consumer multiplies. A second producer
//             warp copies the scales for that into shared memory, 8 K blocks at a time.

#include "async_copy.cuh"
#include "gemm.cuh"
#include "wgmma.cuh"

constexpr int CLUSTER = 2;
constexpr int WGMMA_M = 64;
constexpr int CONSUMER_M_BLOCKS = 2;
constexpr int BLOCK_M = CONSUMERS * CONSUMER_M_BLOCKS * WGMMA_M;
constexpr int STAGES = 4;
constexpr int BLOCKS = 2 * HALF_N / 8;
// The scales of this many K blocks are a sector of each row.
constexpr int SCALE_BLOCKS = 8;
constexpr int SCALE_STAGES = 2;
static_assert(WGMMA_M == 64, "wgmma has M = 64");
static_assert(HALF_N == WGMMA_M, "the launcher encodes both tensor maps with boxes of 64 rows");
static_assert(BLOCK_K == sizeof(Box<8>) / 8, "a K block of e4m3 must be as wide as the 128-byte swizzle");
static_assert((CONSUMER_M_BLOCKS + 1) * BLOCKS * 4 < 232, "the accumulators must fit a consumer's 232 registers");

struct Params {
    TensorMap x;  // [1, rows, K], in boxes of 64 rows
    TensorMap w;  // [groups, weight rows, K], likewise
    GemmParams gemm;
};

// The scales of one K block. The padding puts the 8 K blocks of 4 rows into different banks.
struct alignas(8) Scales {
    float x[BLOCK_M], w[2], padding[2];
};

struct Matmul {
    static constexpr int PRODUCER_REGISTERS = 40;

    struct Shared {
        Box<WGMMA_M> x[STAGES][BLOCK_M / WGMMA_M];
        Box<2 * HALF_N> w[STAGES];
        Scales scales[SCALE_STAGES][SCALE_BLOCKS];
        PipelineStage stages[STAGES], scale_stages[SCALE_STAGES];

        DEVICE void init() {
#pragma unroll
            for (auto& stage : stages) stage.init(1, 4 * CONSUMERS * CLUSTER);
#pragma unroll
            for (auto& stage : scale_stages) stage.init(WARP, CONSUMERS * WARPGROUP);
        }
    };
    static_assert(sizeof(Shared) <= sizeof(Shared::x) + sizeof(Shared::w) + 17 * 1024,
                  "the launcher adds 17 KiB for scales and barriers");

    const Params& params;
    Shared& shared;
    const GemmParams& p = params.gemm;

    // Calls work(group, rows, column tile) for each of this block's tiles. Consecutive tiles share their rows in L2. A
    // cluster's last column tile may lie past the matrix.
    template <class Work> DEVICE void for_each_tile(Work work) const {
        const u32 column_tiles = ceil_div(p.columns, CLUSTER * p.tile_columns()) * CLUSTER;
#pragma unroll 1
        for (u32 index = blockIdx.x; index < (p.rows / BLOCK_M + p.groups) * column_tiles; index += gridDim.x) {
            const SegmentTile tile = find_tile<BLOCK_M>(p.offsets, p.groups, index / column_tiles);
            const u32 rows = uniform(tile.exists() ? min(tile.size - tile.first, BLOCK_M) : 0);
            if (rows > 0) work(tile.segment, TileRows{tile.start + tile.first, 1, rows}, index % column_tiles);
        }
    }

    DEVICE void load_operands() const {
        u32 count = 0;
        for_each_tile([&](u32 group, TileRows rows, u32 column_tile) {
            const u32 m_blocks = ceil_div(rows.count, WGMMA_M);
#pragma unroll 1
            for (u32 k_block = 0; k_block < p.k_blocks && lane_index() == 0; ++k_block, ++count) {
                const u32 stage = count % STAGES;
                Barrier& full_barrier = shared.stages[stage].full;
                shared.stages[stage].acquire_expect_tx(count / STAGES,
                                                       sizeof shared.w[0] + m_blocks * sizeof shared.x[0][0]);
#pragma unroll 1
                for (u32 m_block = blockIdx.x % CLUSTER; m_block < m_blocks; m_block += CLUSTER) {
                    tma_multicast<CLUSTER>(&shared.x[stage][m_block], params.x, k_block * BLOCK_K,
                                           rows.first + m_block * WGMMA_M, 0, full_barrier);
                }
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    tma_load(shared.w[stage].chunks[half * HALF_N], params.w, k_block * BLOCK_K,
                             p.half_start(column_tile, half), group, full_barrier);
                }
            }
        });
    }

    // Scales that do not exist become zeros.
    DEVICE void load_scales() const {
        constexpr int PASS_ROWS = WARP / SCALE_BLOCKS;
        const u32 first_row = lane_index() / SCALE_BLOCKS;
        u32 count = 0;
        for_each_tile([&](u32 group, TileRows rows, u32 column_tile) {
#pragma unroll 1
            for (u32 first_block = 0; first_block < p.k_blocks; first_block += SCALE_BLOCKS, ++count) {
                const u32 k_block = first_block + lane_index() % SCALE_BLOCKS;
                Scales& scales = shared.scales[count % SCALE_STAGES][lane_index() % SCALE_BLOCKS];
                const auto copy = [&](float& s_scale, const float* g_scales, bool exists) {
                    copy_async<4>(shared_address(&s_scale), g_scales + k_block, exists && k_block < p.k_blocks ? 4 : 0);
                };
                shared.scale_stages[count % SCALE_STAGES].acquire(count / SCALE_STAGES);
#pragma unroll 4
                for (u32 row = first_row; row < ceil_div(rows.count, WGMMA_M) * WGMMA_M; row += PASS_ROWS) {
                    copy(scales.x[row], p.x_scales + (rows.first + row) * p.k_blocks, row < rows.count);
                }
                if (first_row < 2) {
                    copy(scales.w[first_row], p.block_scales(group, column_tile, first_row),
                         p.half_start(column_tile, first_row) < p.weight_rows());
                }
                shared.scale_stages[count % SCALE_STAGES].full.arrive_after_copies();
            }
        });
    }

    DEVICE void produce() const {
        if (is_tma_warp()) load_operands();
        else if (warp_index() % 4 == 1) load_scales();
    }

    DEVICE void multiply_block(u32 consumer, u32 count, u32 rows, const Scales& scales,
                               Floats<4> (&acc)[CONSUMER_M_BLOCKS][BLOCKS]) const {
        const u32 stage = count % STAGES;
        const Floats<2> w_scales = load<2>(scales.w);
        const auto release = [&] { shared.stages[stage].empty.template arrive_in_cluster_as_warp<CLUSTER>(); };
        shared.stages[stage].full.wait(count / STAGES);
        if (consumer * WGMMA_M >= rows) {
            __syncwarp();  // none of the warp's lanes may still be waiting
            return release();
        }
#pragma unroll
        for (int own = 0; own < CONSUMER_M_BLOCKS; ++own) {
            const u32 m_block = own * CONSUMERS + consumer, row = m_block * WGMMA_M + warp_row() + lane_index() / 4;
            const float x_scales[2] = {scales.x[row], scales.x[row + 8]};
            Floats<4> partial[BLOCKS];
            run_wgmma([&] {
                wgmma_boxes<e4m3>(partial, shared.x[stage][m_block], 0, shared.w[stage], false);
            }, partial);
            const bool is_last = own == CONSUMER_M_BLOCKS - 1 || (m_block + CONSUMERS) * WGMMA_M >= rows;
            if (is_last) release();
#pragma unroll
            for (int i = 0; i < 4 * BLOCKS; ++i) {
                const float scale = x_scales[i / 2 % 2] * w_scales[i / (2 * BLOCKS)];
                acc[own][i / 4][i % 4] += partial[i / 4][i % 4] * scale;
            }
            if (is_last) break;
        }
    }

    DEVICE void consume(u32 consumer) const {
        u32 count = 0, scale_count = 0;
        for_each_tile([&](u32, TileRows rows, u32 column_tile) {
            Floats<4> acc[CONSUMER_M_BLOCKS][BLOCKS] = {};
#pragma unroll 1
            for (u32 first_block = 0; first_block < p.k_blocks; first_block += SCALE_BLOCKS, ++scale_count) {
                const u32 stage = scale_count % SCALE_STAGES, blocks = min(p.k_blocks - first_block, SCALE_BLOCKS);
                shared.scale_stages[stage].full.wait(scale_count / SCALE_STAGES);
#pragma unroll 1
                for (u32 block = 0; block < blocks; ++block, ++count) {
                    multiply_block(consumer, count, rows.count, shared.scales[stage][block], acc);
                }
                shared.scale_stages[stage].empty.arrive();
            }
#pragma unroll
            for (int own = 0; own < CONSUMER_M_BLOCKS; ++own) {
                const u32 row = (own * CONSUMERS + consumer) * WGMMA_M + warp_row();
                if (row < rows.count) epilogue<BLOCKS / 2>(p, rows, row, column_tile, 0, acc[own]);
            }
        });
    }
};

extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    matmul_sm90a_e4m3(const __grid_constant__ Params p) {
    run_warp_specialized<Matmul, true>(p);
}
