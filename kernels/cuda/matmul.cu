// moe/matmul, fp8/matmul and layer/linear: products of activations and weights in 16, 8 or 4 bits, in groups.
//
//   Bytes     Each used weight once, and the activations from L2 for every 128 weight rows.
//   FLOPs     2 per row, weight row and channel.
//   Limit     Memory while a group has few rows, as in decode; otherwise the tensor cores and the widening of codes.
//   Schedule  A block takes 64 rows of one group and 128 weight rows. Slabs of 128 channels pass through a
//             three-stage cp.async ring as they are stored, and are widened in registers. A warp widens its 32 weight
//             rows once a slab, and multiplies only the 16-row strips of activations that exist. It has the gate and
//             the up row of each of its outputs, so SwiGLU needs no exchange.

#include "product.cuh"
#include "product_operands.cuh"

constexpr int TILE_ROWS = 64;
constexpr int STAGES = 3;
constexpr int THREADS = BAND / 16 * WARP;

// The ring, and then a word for each slab of each row that has scales of its own.
extern __shared__ __align__(128) char s_dynamic[];

template <class T, class X, class W> struct Matmul {
    static constexpr bool X_HAS_SCALES = X::HAS_BLOCK_SCALES;
    static constexpr int X_BYTES = TILE_ROWS * X::ROW_BYTES;
    static constexpr int STAGE_BYTES = X_BYTES + 2 * BAND * W::ROW_BYTES;

    const ProductParams& p;
    const u32 group;
    const TileRows rows;
    const u32 pitch = p.slabs | 1;  // odd, so that the scales of eight rows lie in eight banks
    u32* const s_x_scales = reinterpret_cast<u32*>(s_dynamic + STAGES * STAGE_BYTES);
    u32* const s_w_scales = s_x_scales + TILE_ROWS * pitch;

    Floats<4> sums[TILE_ROWS / 16][4] = {};

    // The weight row of the tile's row `row`, counted through all groups, and whether it exists.
    DEVICE u64 weight_row(u32 row, bool& exists) const {
        const u32 band = row / BAND;
        exists = p.band_start(blockIdx.x, p.gated ? 0 : band) + row % BAND < p.columns;
        return u64(group) * p.weight_rows() + p.band_start(blockIdx.x, band) + row % BAND;
    }

    // What lies past a row's end, or in a row that does not exist, becomes zeros.
    template <class Operand, int ROWS, class Locate> DEVICE void fetch(u32 s_rows, u32 slab, Locate locate) const {
        const u32 chunk = threadIdx.x % Operand::CHUNKS;
        const bool is_inside = slab * SLAB + chunk * (SLAB / Operand::CHUNKS) < p.depth;
#pragma unroll 4
        for (u32 row = threadIdx.x / Operand::CHUNKS; row < ROWS; row += THREADS / Operand::CHUNKS) {
            bool exists;
            const char* g_chunk = locate(row, exists) + slab * Operand::ROW_BYTES + chunk * 16;
            copy_async(s_rows + Operand::offset(row, chunk), g_chunk, exists && is_inside ? 16 : 0);
        }
    }

    // Always commits one group, so that the count of groups in flight is the same in every round.
    DEVICE void fetch_slab(u32 slab) const {
        const u32 s_stage = shared_address(s_dynamic) + slab % STAGES * STAGE_BYTES;
        if (slab < p.slabs) {
            fetch<X, TILE_ROWS>(s_stage, slab, [&](u32 row, bool& exists) {
                exists = row < rows.count;
                return p.x + (rows.first + row * rows.step) * p.x_row_bytes;
            });
            fetch<W, 2 * BAND>(s_stage + X_BYTES, slab, [&](u32 row, bool& exists) {
                return p.w + weight_row(row, exists) * (p.depth / (SLAB / W::CHUNKS) * 16);
            });
        }
        commit_copies();
    }

    // A slab takes 4 bytes of each row's scales, which would waste the rest of a sector. So all come at the start.
    template <int ROWS, class Locate>
    DEVICE void fetch_scales(u32* s_scales, const void* g_scales, Locate locate) const {
#pragma unroll 1
        for (u32 row = warp_index(); row < ROWS; row += THREADS / WARP) {
            bool exists;
            const u32* g_row = static_cast<const u32*>(g_scales) + locate(row, exists) * p.slabs;
#pragma unroll 1
            for (u32 slab = lane_index(); slab < p.slabs; slab += WARP) {
                copy_async<4>(shared_address(s_scales + row * pitch + slab), g_row + slab, exists ? 4 : 0);
            }
        }
    }

    DEVICE void add_slab(u32 slab) {
        const char* const s_stage = s_dynamic + slab % STAGES * STAGE_BYTES;
        Strip weights[4];
        float band_scales[2] = {1.0f, 1.0f};
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            const u32 row = block / 2 * BAND + warp_index() * 16 + block % 2 * 8 + lane_index() / 4;
            weights[block] = W::read(s_stage + X_BYTES, row, W::HAS_ROW_SCALES ? s_w_scales[row * pitch + slab] : 0);
            if (W::HAS_BLOCK_SCALES && block < 2) band_scales[block] = p.block_scales(group, blockIdx.x, block)[slab];
        }
#pragma unroll
        for (int strip = 0; strip < TILE_ROWS / 16; ++strip) {
            if (strip * 16 >= rows.count) break;
            const u32 row = strip * 16 + lane_index() / 4;
            const Strip top = X::read(s_stage, row, 0), bottom = X::read(s_stage, row + 8, 0);
            Floats<4> products[4] = {};
#pragma unroll
            for (int pair = 0; pair < 16; pair += 2) {
                const Matrices x = {{top.pairs[pair], bottom.pairs[pair], top.pairs[pair + 1], bottom.pairs[pair + 1]}};
#pragma unroll
                for (int block = 0; block < 4; ++block) {
                    mma<T>(products[block], x, weights[block].pairs[pair], weights[block].pairs[pair + 1]);
                }
            }
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const u32* s_scale = s_x_scales + (row + i / 2 % 2 * 8) * pitch + slab;
                const float x_scale = X_HAS_SCALES ? __uint_as_float(*s_scale) : 1.0f;
                sums[strip][i / 4][i % 4] += products[i / 4][i % 4] * (x_scale * band_scales[i / 8]);
            }
        }
    }

    DEVICE void run() {
        if (X_HAS_SCALES) {
            fetch_scales<TILE_ROWS>(s_x_scales, p.x_scales, [&](u32 row, bool& exists) {
                exists = row < rows.count;
                return rows.first + row;
            });
        }
        if (W::HAS_ROW_SCALES) {
            fetch_scales<2 * BAND>(s_w_scales, p.w_scales,
                                   [&](u32 row, bool& exists) { return weight_row(row, exists); });
        }
#pragma unroll 1
        for (u32 slab = 0; slab < STAGES - 1; ++slab) fetch_slab(slab);
#pragma unroll 1
        for (u32 slab = 0; slab < p.slabs; ++slab) {
            // After the barrier this slab has landed, and the last one's stage is free.
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fetch_slab(slab + STAGES - 1);
            add_slab(slab);
        }
#pragma unroll
        for (int strip = 0; strip < TILE_ROWS / 16; ++strip) {
            if (strip * 16 >= rows.count) break;
            write_product<2>(p, rows, strip * 16, blockIdx.x, warp_index() * 16, sums[strip]);
        }
    }
};

template <class T, class X, class W> DEVICE void matmul(const ProductParams& p) {
    const SegmentTile tile = p.offsets ? find_tile<TILE_ROWS>(p.offsets, p.groups, blockIdx.y)
                                       : SegmentTile{blockIdx.z, 0, p.rows, blockIdx.y * TILE_ROWS};
    if (!tile.exists()) return;
    const u32 step = gridDim.z;
    const TileRows rows = {u64(tile.start + tile.first) * step + blockIdx.z, step, tile.size - tile.first};
    Matmul<T, X, W>{p, tile.segment, rows}.run();
}

#define ENTRY(NAME, T, X, W) \
    extern "C" __global__ void __launch_bounds__(THREADS) matmul_##NAME(const ProductParams p) { matmul<T, X, W>(p); }
#define ENTRIES(T)                                  \
    ENTRY(T##_##T, T, HalfOperand<T>, HalfOperand<T>) \
    ENTRY(T##_e4m3, T, HalfOperand<T>, Fp8Operand<T>)
FOR_HALF_TYPES(ENTRIES)
ENTRY(e4m3_e4m3, bf16, Fp8Operand<bf16>, Fp8Operand<bf16>)
ENTRY(e4m3_e2m1, bf16, Fp8Operand<bf16>, Fp4Operand)
