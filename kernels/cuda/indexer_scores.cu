// indexer/scores: the weighted sum over heads of ReLU(q . k), for each key of the indexer's FP8 cache.
//
//   Bytes     136 per query and key; the queries of one sequence share the keys in L2.
//   FLOPs     259 per head and key, which is 122 per byte with 64 heads.
//   Limit     Memory and the tensor cores about equally.
//   Schedule  A warp keeps one query's heads in registers as fp16, and takes every n-th page, so the warps share any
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

struct KeyTile {
    Codes top, bottom;
    float scale;

    DEVICE static KeyTile at(const ScoreParams& p, u32 sequence, u32 first_key) {
        const char* g_page = p.cache + p.page(sequence, first_key / PAGE_KEYS) * PAGE_BYTES;
        const char* g_row = g_page + (first_key % PAGE_KEYS + lane_index() / 4) * WIDTH;
        const float* g_scales = reinterpret_cast<const float*>(g_page + PAGE_CODES) + first_key % PAGE_KEYS;
        return {Codes::at(g_row), Codes::at(g_row + 8 * WIDTH), g_scales[scored_key()]};
    }
};

template <int BLOCKS> DEVICE void indexer_scores(const ScoreParams& p) {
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
        const Codes codes = head < p.heads ? Codes::at(p.q + (u64(query) * p.heads + head) * WIDTH) : Codes{};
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
                mma<fp16>(dots[block], keys, q[block][step][0], q[block][step][1]);
            }
        }
        const float score = heads.score(dots) * tile.scale;
        if (threadIdx.x % 4 < 2) p.scores_of(query)[own_key] = own_key < length ? score : minus_infinity();
    }
}

#define ENTRY(HEADS)                                           \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) \
        indexer_scores_heads##HEADS(const ScoreParams p) { indexer_scores<HEADS / 8>(p); }
ENTRY(32)
ENTRY(64)
