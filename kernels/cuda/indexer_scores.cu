// indexer/scores and v41/scores: the weighted sum over heads of ReLU(q . k), for each key of an FP8 or FP4 cache.
//
//   Bytes     136 per query and key, or 72 in FP4; the queries of one sequence share the keys in L2.
//   FLOPs     259 per head and key, which is about 120 per byte in V3.2 and in V4.1.
//   Limit     Memory and the tensor cores about equally.
//   Schedule  A warp keeps one query's heads in registers in 16 bits, and takes every n-th page, so the warps share any
//             length evenly. Keys go straight from global memory to registers, 16 at a time and one step ahead. A lane
//             holds the same channels of the keys and of the heads, and the order along K does not matter.

#include "indexer.cuh"
#include "narrow_floats.cuh"
#include "tensor_core.cuh"

constexpr int WARPS = 4;
constexpr int TILE_KEYS = 16;
static_assert(TILE_KEYS == 16, "a tile of keys is the M of one m16n8k16");
static_assert(PAGE_KEYS % TILE_KEYS == 0, "a tile must not straddle two pages");
static_assert(WIDTH == 4 * 2 * 16, "four lanes load a row, with two 16-byte loads each");

// A lane's 32 e4m3 values of one row: 16 from each half.
struct Codes {
    Words<4> halves[2];

    DEVICE static Codes at(const char* g_row) {
        const char* g_own = g_row + threadIdx.x % 4 * 16;
        return {{load_words<4>(g_own), load_words<4>(g_own + WIDTH / 2)}};
    }
    DEVICE u32 pair(int step, int index) const { return widen_e4m3<fp16>(halves[step / 4].words[step % 4], index); }
};

struct Fp8Keys {
    using Operand = fp16;
    Codes top, bottom;
    float scale;

    DEVICE static Codes head(const ScoreParams& p, u64 index) { return Codes::at(p.q + index * WIDTH); }
    DEVICE static Fp8Keys at(const ScoreParams& p, u32 sequence, u32 first_key) {
        const char* g_page = p.cache + p.page(sequence, first_key / PAGE_KEYS) * PAGE_BYTES;
        const char* g_row = g_page + (first_key % PAGE_KEYS + lane_index() / 4) * WIDTH;
        const float* g_scales = reinterpret_cast<const float*>(g_page + PAGE_CODES) + first_key % PAGE_KEYS;
        return {Codes::at(g_row), Codes::at(g_row + 8 * WIDTH), g_scales[scored_key()]};
    }
};

struct Fp4Params : ScoreParams {
    const unsigned char* q_exponents;  // ue8m0 [batch * queries, heads, 4]
};

// A lane's 32 e2m1 values of one row. They share a power of two, so bfloat16 holds the scaled values exactly.
struct Fp4Codes {
    Words<4> codes;
    u32 scale;

    DEVICE static Fp4Codes at(const char* g_rows, const unsigned char* g_exponents, u64 row) {
        const u64 group = row * 4 + threadIdx.x % 4;
        return {load_words<4>(g_rows + group * 16), g_exponents[group] * (0x10001u << MANTISSA_BITS<bf16>)};
    }
    DEVICE u32 pair(int step, int index) const {
        return multiply_pairs<bf16>(widen_e2m1(codes.words[step / 2], step % 2 * 2 + index), scale);
    }
};

// A page holds its keys in e2m1, and then their ue8m0 scales.
struct Fp4Keys {
    using Operand = bf16;
    static constexpr int CODES = PAGE_KEYS * WIDTH / 2, BYTES = CODES + PAGE_KEYS * 4;
    Fp4Codes top, bottom;
    float scale = 1.0f;

    DEVICE static Fp4Codes head(const Fp4Params& p, u64 index) { return Fp4Codes::at(p.q, p.q_exponents, index); }
    DEVICE static Fp4Keys at(const ScoreParams& p, u32 sequence, u32 first_key) {
        const char* g_page = p.cache + p.page(sequence, first_key / PAGE_KEYS) * BYTES;
        const auto g_exponents = reinterpret_cast<const unsigned char*>(g_page + CODES);
        const u32 key = first_key % PAGE_KEYS + lane_index() / 4;
        return {Fp4Codes::at(g_page, g_exponents, key), Fp4Codes::at(g_page, g_exponents, key + 8)};
    }
};

template <int BLOCKS, class KeyTile, class Params> DEVICE void indexer_scores(const Params& p) {
    constexpr int STEPS = WIDTH / 16;
    const u32 query = blockIdx.x, sequence = query / p.queries;
    const u32 warp = blockIdx.y * WARPS + warp_index(), warps = gridDim.y * WARPS;
    const u32 length = p.lengths[query], pages = ceil_div(length, PAGE_KEYS);
    mask_pages(p, query, pages, warp * WARP + lane_index(), warps * WARP);
    if (warp >= pages) return;

    KeyTile next = KeyTile::at(p, sequence, warp * PAGE_KEYS);
    HeadWeights<BLOCKS> heads;
    heads.load(p, query);
    u32 q[BLOCKS][STEPS][2];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        const u32 head = block * 8 + lane_index() / 4;
        const auto codes = head < p.heads ? KeyTile::head(p, u64(query) * p.heads + head) : decltype(next.top){};
#pragma unroll
        for (int i = 0; i < 2 * STEPS; ++i) q[block][i / 2][i % 2] = codes.pair(i / 2, i % 2);
    }

#pragma unroll 1
    for (u32 key = warp * PAGE_KEYS; key < pages * PAGE_KEYS;) {
        const KeyTile tile = next;
        const u32 own_key = key + scored_key();
        key += TILE_KEYS;
        if (key % PAGE_KEYS == 0) key += (warps - 1) * PAGE_KEYS;
        if (key < pages * PAGE_KEYS) next = KeyTile::at(p, sequence, key);

        Floats<4> dots[BLOCKS] = {};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const Matrices keys = {{tile.top.pair(step, 0), tile.bottom.pair(step, 0),
                                    tile.top.pair(step, 1), tile.bottom.pair(step, 1)}};
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block) {
                mma<typename KeyTile::Operand>(dots[block], keys, q[block][step][0], q[block][step][1]);
            }
        }
        const float score = heads.score(dots) * tile.scale;
        if (threadIdx.x % 4 < 2) p.scores_of(query)[own_key] = own_key < length ? score : minus_infinity();
    }
}

#define ENTRY(NAME, HEADS, KEYS, PARAMS)                       \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) \
        NAME##_heads##HEADS(const PARAMS p) { indexer_scores<HEADS / 8, KEYS>(p); }
ENTRY(indexer_scores, 32, Fp8Keys, ScoreParams)
ENTRY(indexer_scores, 64, Fp8Keys, ScoreParams)
ENTRY(v41_scores, 32, Fp4Keys, Fp4Params)
ENTRY(v41_scores, 64, Fp4Keys, Fp4Params)
