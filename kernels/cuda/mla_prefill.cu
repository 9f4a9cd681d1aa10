// mla/prefill: causal varlen attention, with heads of 192 channels for Q and K and of 128 for V.
//
//   Bytes     640 per head of each query and each key. Every block of 128 queries reads its keys from L2.
//   FLOPs     640 per head, query and visible key.
//   Limit     The tensor cores, and the shared-memory reads that feed them.
//   Schedule  A block takes 128 queries of one head, 16 for each warp, and keeps them and their outputs in registers.
//             Tiles of 64 keys and values are double-buffered with cp.async. A warp skips the tiles that lie past its
//             diagonal, and masks only those that cross it.

#include "prefill.cuh"
#include "swizzle.cuh"

constexpr int THREADS = BLOCK_QUERIES / 16 * WARP;
constexpr int TILE_KEYS = 64;
constexpr int KEY_BYTES = 2 * QK_HEAD_DIM;
constexpr int VALUE_BYTES = 2 * V_HEAD_DIM;
constexpr int STAGE_BYTES = TILE_KEYS * (KEY_BYTES + VALUE_BYTES);
static_assert(BLOCK_QUERIES % 16 == 0 && is_whole_warps(THREADS), "each warp takes the 16 rows of an m16n8k16");
static_assert(TILE_KEYS % 16 == 0 && QK_HEAD_DIM % 16 == 0, "both GEMMs take whole k16 steps");
static_assert(BLOCK_QUERIES * KEY_BYTES >= STAGE_BYTES, "the launcher sizes the second stage for Q");
static_assert(STAGE_BYTES + BLOCK_QUERIES * KEY_BYTES <= SM80_SHARED_BYTES, "the block exceeds an SM's shared memory");

template <class T> struct Params {
    PrefillParams<T> prefill;
    const T* q;  // [queries, heads, 192]
    const T* k;  // [keys, heads, 192]
    const T* v;  // [keys, heads, 128]
    u64 q_stride, k_stride, v_stride;
};

// Two stages. Q is staged in the second, and extends a little past it.
extern __shared__ __align__(128) char s_dynamic[];

template <class T> struct Prefill {
    const Params<T>& p;
    const QueryBlock<T> block{p.prefill};
    const u32 lane = lane_index(), warp_row = warp_index() * 16;

    Matrices q[QK_HEAD_DIM / 16];
    Floats<4> output[V_HEAD_DIM / 8] = {};
    OnlineSoftmax softmax;

    // Loads ROWS tokens from `first` on, of the sequence of `count` tokens that begins at `start`.
    template <int ROWS, int BYTES>
    DEVICE void fetch(u32 s_rows, const T* g_tensor, u64 stride, u32 start, u32 count, u32 first) const {
        fetch_rows<ROWS, BYTES, THREADS>(s_rows, [&](u32 row) -> RowSource {
            return {g_tensor + (u64(start + first + row) * p.prefill.heads + blockIdx.y) * stride, first + row < count};
        });
    }

    DEVICE u32 stage_of(int key) const { return shared_address(s_dynamic) + key / TILE_KEYS % 2 * STAGE_BYTES; }

    DEVICE void fetch_tile(int key) const {
        const u32 s_keys = stage_of(key), s_values = s_keys + TILE_KEYS * KEY_BYTES;
        fetch<TILE_KEYS, KEY_BYTES>(s_keys, p.k, p.k_stride, block.first_key, block.keys, key);
        fetch<TILE_KEYS, VALUE_BYTES>(s_values, p.v, p.v_stride, block.first_key, block.keys, key);
        commit_copies();
    }

    DEVICE void start() {
        const u32 s_queries = stage_of(TILE_KEYS);
        fetch<BLOCK_QUERIES, KEY_BYTES>(s_queries, p.q, p.q_stride, block.tile.start, block.tile.size,
                                        block.tile.first);
        fetch_tile(0);
        wait_for_copies<0>();
        __syncthreads();
        const Ldmatrix<KEY_BYTES> address(s_queries, warp_row + lane % 16, lane / 16);
#pragma unroll
        for (int step = 0; step < QK_HEAD_DIM / 16; ++step) q[step] = load_matrices(address.at(step));
    }

    DEVICE void attend(int key) {
        Floats<4> tile[TILE_KEYS / 8] = {};
        const Ldmatrix<KEY_BYTES> key_address(stage_of(key), lane / 16 * 8 + lane % 8, lane / 8 % 2);
        gemm_qk<T>(tile, q, key_address);
        block.mask(tile, warp_row, key);
        rescale_output(output, softmax.exponentiate(tile));
        const Ldmatrix<VALUE_BYTES> value_address(stage_of(key) + TILE_KEYS * KEY_BYTES, lane % 16, lane / 16);
        gemm_pv<T>(output, tile, value_address);
    }

    DEVICE void run() {
        if (!block.tile.exists()) return;
        start();
        const int end = block.visible(BLOCK_QUERIES - 1);
        const bool has_rows = block.tile.first + warp_row < block.tile.size;
        for (int key = 0; key < end; key += TILE_KEYS) {
            // After the barrier this tile has landed, and the other stage is free.
            wait_for_copies<0>();
            __syncthreads();
            if (key + TILE_KEYS < end) fetch_tile(key + TILE_KEYS);
            if (has_rows && key < block.visible(warp_row + 15)) attend(key);
        }
        block.write(warp_row, output, softmax);
    }
};

#define ENTRY(T) \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) mla_prefill_##T(const Params<T> p) { Prefill<T>{p}.run(); }
FOR_HALF_TYPES(ENTRY)
