// moe/matmul on Hopper, for FP8 activations and weights.
//
//   Bytes     Each used weight once. A slab of a full tile takes 48 KiB from L2 for 8.4 MFLOP.
//   FLOPs     2 per row, weight row and channel, with a group's rows rounded up to 64.
//   Limit     Memory while a group has few rows, as in decode; otherwise the tensor cores.
//   Schedule  One block stays on each multiprocessor and takes tiles of 256 rows and 128 weight rows in turn, so
//             the next tile's loads run beside this one's stores. TMA fills a four-stage ring, and skips the strips
//             of 64 rows that a group lacks. Each consumer has two strips. FP8 wgmma keeps only 14 bits of a sum, so
//             every slab starts from zero, and is scaled and added in float32 while the other consumer multiplies.

#include "product.cuh"
#include "wgmma.cuh"

constexpr int STRIP_ROWS = 64;
constexpr int OWN_STRIPS = 2;
constexpr int TILE_ROWS = CONSUMERS * OWN_STRIPS * STRIP_ROWS;
constexpr int STAGES = 4;
constexpr int BLOCKS = 2 * BAND / 8;

struct Params {
    TensorMap x;  // [1, rows, depth], in boxes of 64 rows
    TensorMap w;  // [groups, weight rows, depth], likewise
    ProductParams product;
};

struct Matmul {
    static constexpr int PRODUCER_REGISTERS = 24;

    struct Shared {
        Box<STRIP_ROWS> x[STAGES][TILE_ROWS / STRIP_ROWS];
        Box<2 * BAND> w[STAGES];
        Handover stages[STAGES];

        DEVICE void init() {
#pragma unroll
            for (auto& stage : stages) stage.init(1, 4 * CONSUMERS);
        }
    };

    const Params& params;
    Shared& shared;
    const ProductParams& p = params.product;

    // Calls work(group, rows, column tile) for each of this block's tiles. Neighbours in the order share their rows.
    template <class Work> DEVICE void for_each_tile(Work work) const {
        const u32 column_tiles = divide_up(p.columns, p.tile_columns());
#pragma unroll 1
        for (u32 index = blockIdx.x; index < (p.rows / TILE_ROWS + p.groups) * column_tiles; index += gridDim.x) {
            const SegmentTile tile = find_tile<TILE_ROWS>(p.offsets, p.groups, index / column_tiles);
            if (!tile.exists()) continue;
            work(tile.segment, TileRows{tile.start + tile.first, 1, min(tile.size - tile.first, TILE_ROWS)},
                 index % column_tiles);
        }
    }

    DEVICE void produce() const {
        if (!is_loading_warp()) return;
        u32 count = 0;
        for_each_tile([&](u32 group, TileRows rows, u32 column_tile) {
            const u32 strips = divide_up(rows.count, STRIP_ROWS);
#pragma unroll 1
            for (u32 slab = 0; slab < p.slabs && lane_index() == 0; ++slab, ++count) {
                const u32 stage = count % STAGES;
                Barrier& landed = shared.stages[stage].full;
                shared.stages[stage].start_filling(count / STAGES, sizeof shared.w[0] + strips * sizeof shared.x[0][0]);
#pragma unroll
                for (int band = 0; band < 2; ++band) {
                    load_box(shared.w[stage].chunks[band * BAND], params.w, slab * SLAB,
                             p.band_start(column_tile, band),
                             group, landed);
                }
#pragma unroll 1
                for (u32 strip = 0; strip < strips; ++strip) {
                    load_box(&shared.x[stage][strip], params.x, slab * SLAB, rows.first + strip * STRIP_ROWS, 0,
                             landed);
                }
            }
        });
    }

    DEVICE void consume(u32 consumer) const {
        u32 count = 0;
        for_each_tile([&](u32 group, TileRows rows, u32 column_tile) {
            const float* g_w_scales[2] = {p.block_scales(group, column_tile, 0), p.block_scales(group, column_tile, 1)};
            const float* g_x_scales = p.x_scales + rows.first * p.slabs;
            Floats<4> sums[OWN_STRIPS][BLOCKS] = {};
#pragma unroll 1
            for (u32 slab = 0; slab < p.slabs; ++slab, ++count) {
                const u32 stage = count % STAGES;
                const float w_scales[2] = {g_w_scales[0][slab], g_w_scales[1][slab]};
                shared.stages[stage].full.wait(count / STAGES);
#pragma unroll
                for (int own = 0; own < OWN_STRIPS; ++own) {
                    const u32 strip = own * CONSUMERS + consumer;
                    const u32 row = strip * STRIP_ROWS + warp_row() + lane_index() / 4;
                    if (strip * STRIP_ROWS >= rows.count) break;
                    // Rows past the group's end are never stored.
                    const float x_scales[2] = {row < rows.count ? g_x_scales[row * p.slabs + slab] : 0.0f,
                                               row + 8 < rows.count ? g_x_scales[(row + 8) * p.slabs + slab] : 0.0f};
                    Floats<4> products[BLOCKS];
                    run_products([&] {
                        multiply_boxes<e4m3>(products, shared.x[stage][strip], 0, shared.w[stage], false);
                    }, products);
#pragma unroll
                    for (int i = 0; i < 4 * BLOCKS; ++i) {
                        const float scale = x_scales[i / 2 % 2] * w_scales[i / (2 * BLOCKS)];
                        sums[own][i / 4][i % 4] += products[i / 4][i % 4] * scale;
                    }
                }
                __syncwarp();  // a warp without strips has met no wgmma, and no lane may still be waiting
                shared.stages[stage].empty.arrive_as_warp();
            }
#pragma unroll
            for (int own = 0; own < OWN_STRIPS; ++own) {
                const u32 row = (own * CONSUMERS + consumer) * STRIP_ROWS + warp_row();
                if (row < rows.count) write_product<BLOCKS / 2>(p, rows, row, column_tile, 0, sums[own]);
            }
        });
    }
};

extern "C" __global__ void __launch_bounds__(SPECIALIZED_THREADS, 1)
    matmul_sm90a_e4m3(const __grid_constant__ Params p) {
    run_specialized<Matmul>(p);
}
