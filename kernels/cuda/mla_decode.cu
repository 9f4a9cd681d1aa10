// mla/decode: absorbed latent attention over a paged cache, split along the keys.
//
// A row is one head of one query, and all rows of a sequence share its keys.
//   Bytes     1152 per key, plus 2176 per row, plus 4112 per row and split when there are several.
//   FLOPs     2 * (576 + 512) per row and key, which is 1.9 * rows per byte.
//   Limit     Memory up to about 64 rows. Beyond that the tensor cores, and just as tightly the shared-memory
//             reads that feed them: one 512-byte ldmatrix for two products.
//   Schedule  A block takes 16, 32 or 64 rows and one split. Tiles of 32 keys pass through a three-stage
//             cp.async ring, and each serves as both key and value. A team of 2 or 4 warps owns 16 rows, and
//             each member owns a slice of the channels, so queries and outputs stay in registers. Members add
//             up their partial logits through shared memory, run the same online softmax, and multiply the
//             weights into their own slice of the values. `combine` then merges the splits in order.

#include "async_copy.cuh"
#include "tensor_core.cuh"

constexpr int KEY_WIDTH = 576;
constexpr int VALUE_WIDTH = 512;
constexpr int TILE_KEYS = 32;
constexpr int STAGES = 3;
constexpr int TEAM_ROWS = 16;
constexpr int ENTRY_BYTES = 2 * KEY_WIDTH;
constexpr int TILE_BYTES = TILE_KEYS * ENTRY_BYTES;
constexpr int RING_BYTES = STAGES * TILE_BYTES;
constexpr float LN_2 = 0.693147180559945309f;

// A softmax so far, in base 2: the largest scaled logit, and the sum of 2^(logit - max). No key gives sum 0.
struct alignas(8) Softmax {
    float max;
    float sum;
};

template <class T> struct Params {
    const T* q;             // [batch * rows, 576]
    const T* cache;         // [pages, page_size, 576]
    const int* page_table;  // [batch, max_pages]
    const int* lengths;     // [batch]
    T* out;                 // [batch * rows, 512]
    float* lse;             // [batch * rows]
    float* split_out;       // [batch * rows, splits, 512], written only where the split has keys
    Softmax* split_softmax; // [batch * rows, splits]
    u64 q_stride, out_stride;
    u32 queries, heads, max_pages, log2_page_size, splits;
    float scale_log2;       // softmax_scale * log2(e)
};

DEVICE float exp2_approx(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

DEVICE float natural_lse(Softmax softmax) {
    return softmax.sum == 0.0f ? minus_infinity() : fmaf(softmax.max, LN_2, logf(softmax.sum));
}

// Where 16-byte chunk `chunk` of entry `entry` lies. Entries are 9 * 128 bytes apart, so without the XOR the
// eight rows of an ldmatrix would share four banks.
DEVICE u32 swizzled(u32 entry, u32 chunk) { return entry * ENTRY_BYTES + (chunk ^ entry % 8) * 16; }

// One lane's ldmatrix addresses along an entry, in steps of two chunks. The swizzle repeats every four steps,
// so four registers and constant offsets reach them all.
struct Walk {
    u32 first[4];
    DEVICE Walk(u32 entry, u32 chunk) {
#pragma unroll
        for (int step = 0; step < 4; ++step) first[step] = swizzled(entry, chunk + 2 * step);
    }
    DEVICE u32 at(int step) const { return first[step % 4] + step / 4 * 128; }
};

template <class T, int TEAMS, int MEMBERS> struct Decoder {
    static constexpr int THREADS = TEAMS * MEMBERS * WARP;
    static constexpr int ROWS = TEAMS * TEAM_ROWS;
    static constexpr int KEY_STEPS = KEY_WIDTH / MEMBERS / 16;
    static constexpr int SLICE = VALUE_WIDTH / MEMBERS;
    static constexpr int PITCH = SLICE + 8;  // of staged output rows; spreads a fragment over all banks
    static constexpr int LOGIT_BLOCKS = TILE_KEYS / 8;
    static_assert(ROWS * ENTRY_BYTES <= RING_BYTES - TILE_BYTES, "the queries borrow the ring after tile 0");

    const Params<T>& p;
    char* const s_ring;  // followed by the partial logits, float [warps, LOGIT_BLOCKS, WARP, 4]
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u32 team = warp / MEMBERS, member = warp % MEMBERS;
    const u32 split = blockIdx.y, sequence = blockIdx.z;
    const u32 rows = p.queries * p.heads;
    const u32 block_row = blockIdx.x * ROWS, team_row = block_row + team * TEAM_ROWS;

    // A lane holds parts of two rows, lane / 4 and 8 below it: the two halves of each Floats<4>.
    Matrices q[KEY_STEPS];
    Floats<4> output[SLICE / 8];
    Softmax softmax[2];  // `sum` covers this lane's columns only, until `finish`
    int visible[2];      // keys that the row may see

    DEVICE u64 batch_row(u32 row) const { return u64(sequence) * rows + row; }

    // Eight threads copy each entry, 128 bytes at a time. Where `locate` gives null the entry becomes zeros,
    // since a weight of 0 would not cancel a NaN.
    template <int ENTRIES, class Locate> DEVICE void fetch(u32 s_target, Locate locate) const {
#pragma unroll
        for (int first = 0; first < ENTRIES; first += THREADS / 8) {
            const u32 entry = first + threadIdx.x / 8, chunk = threadIdx.x % 8;
            const T* g_entry = locate(entry);
            const T* g_chunk = (g_entry ? g_entry : p.q) + chunk * 8;
            const u32 s_chunk = s_target + swizzled(entry, chunk);
#pragma unroll
            for (int i = 0; i < ENTRY_BYTES / 128; ++i) {
                copy_async(s_chunk + i * 128, g_chunk + i * 64, g_entry != nullptr);
            }
        }
    }

    // Always commits one group, so that the count of groups in flight is the same in every round.
    DEVICE void fetch_tile(u32 stage, u32 first_key, u32 end_key) const {
        if (first_key < end_key) {
            const int* g_pages = p.page_table + u64(sequence) * p.max_pages;
            fetch<TILE_KEYS>(shared_address(s_ring) + stage * TILE_BYTES, [&](u32 entry) -> const T* {
                const u32 key = first_key + entry;
                if (key >= end_key) return nullptr;
                const u64 page = g_pages[key >> p.log2_page_size];
                const u32 offset = key & ((1u << p.log2_page_size) - 1);
                return p.cache + ((page << p.log2_page_size) + offset) * KEY_WIDTH;
            });
        }
        commit_copies();
    }

    // Brings the queries into registers, and leaves the first two tiles in flight.
    DEVICE void start(u32 first_key, u32 end_key) {
        const u32 s_queries = shared_address(s_ring) + TILE_BYTES;
        fetch<ROWS>(s_queries, [&](u32 entry) -> const T* {
            return block_row + entry < rows ? p.q + batch_row(block_row + entry) * p.q_stride : nullptr;
        });
        commit_copies();
        fetch_tile(0, first_key, end_key);
        wait_for_copies<1>();
        __syncthreads();
        const Walk walk(team * TEAM_ROWS + lane % 16, member * 2 * KEY_STEPS + lane / 16);
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) q[step] = load_matrices(s_queries + walk.at(step));
        __syncthreads();
        fetch_tile(1, first_key + TILE_KEYS, end_key);
    }

    DEVICE float* partial_logits(u32 of_warp, int block) const {
        return reinterpret_cast<float*>(s_ring + RING_BYTES) + ((of_warp * LOGIT_BLOCKS + block) * WARP + lane) * 4;
    }

    // This member's channels of queries * keys.
    DEVICE void publish_partial_logits(u32 s_tile) const {
        const Walk walk(lane / 16 * 8 + lane % 8, member * 2 * KEY_STEPS + lane / 8 % 2);
        Floats<4> logits[LOGIT_BLOCKS] = {};
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) {
#pragma unroll
            for (int block = 0; block < LOGIT_BLOCKS; block += 2) {
                const Matrices keys = load_matrices(s_tile + walk.at(step) + block * 8 * ENTRY_BYTES);
                mma<T>(logits[block], q[step], keys.part[0], keys.part[1]);
                mma<T>(logits[block + 1], q[step], keys.part[2], keys.part[3]);
            }
        }
#pragma unroll
        for (int block = 0; block < LOGIT_BLOCKS; ++block) store(partial_logits(warp, block), logits[block]);
    }

    // Scaled and masked. Every member adds in the same order, and so gets the same bits.
    DEVICE Floats<4> gather_logits(int block, u32 first_key) const {
        Floats<4> logits = load<4>(partial_logits(team * MEMBERS, block));
#pragma unroll
        for (int other = 1; other < MEMBERS; ++other) {
            add_scaled(logits, 1.0f, load<4>(partial_logits(team * MEMBERS + other, block)));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int key = first_key + block * 8 + lane % 4 * 2 + i % 2;
            logits[i] = key < visible[i / 2] ? logits[i] * p.scale_log2 : minus_infinity();
        }
        return logits;
    }

    // Turns a tile's logits into weights, and moves what came before onto the new maximum.
    DEVICE void update_softmax(Floats<4> (&tile)[LOGIT_BLOCKS]) {
        float decay[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float max = softmax[half].max;
#pragma unroll
            for (auto& block : tile) max = fmaxf(max, fmaxf(block[2 * half], block[2 * half + 1]));
            max = lane_max<4>(max);
            // A row that has seen no key yet must not compute -inf - -inf.
            const float shift = max == minus_infinity() ? 0.0f : max;
            decay[half] = max == softmax[half].max ? 1.0f : exp2_approx(softmax[half].max - shift);
            float sum = 0.0f;
#pragma unroll
            for (auto& block : tile) {
                block[2 * half] = exp2_approx(block[2 * half] - shift);
                block[2 * half + 1] = exp2_approx(block[2 * half + 1] - shift);
                sum += block[2 * half] + block[2 * half + 1];
            }
            softmax[half] = {max, fmaf(softmax[half].sum, decay[half], sum)};
        }
        // In a long sequence most tiles raise no row's maximum.
        if (__any_sync(ALL_LANES, decay[0] != 1.0f || decay[1] != 1.0f)) {
#pragma unroll
            for (auto& block : output) {
#pragma unroll
                for (int i = 0; i < 4; ++i) block[i] *= decay[i / 2];
            }
        }
    }

    // output += weights * this member's channels of the values.
    DEVICE void accumulate(u32 s_tile, const Floats<4> (&weights)[LOGIT_BLOCKS]) {
        const Walk walk(lane % 16, member * (SLICE / 8) + lane / 16);
#pragma unroll
        for (int block = 0; block < LOGIT_BLOCKS; block += 2) {
            const Floats<4>&left = weights[block], &right = weights[block + 1];
            const Matrices rounded = {{pack_pair<T>(left[0], left[1]), pack_pair<T>(left[2], left[3]),
                                       pack_pair<T>(right[0], right[1]), pack_pair<T>(right[2], right[3])}};
#pragma unroll
            for (int step = 0; step < SLICE / 16; ++step) {
                const Matrices values = load_matrices_transposed(s_tile + walk.at(step) + block * 8 * ENTRY_BYTES);
                mma<T>(output[2 * step], rounded, values.part[0], values.part[1]);
                mma<T>(output[2 * step + 1], rounded, values.part[2], values.part[3]);
            }
        }
    }

    DEVICE void attend(u32 first_key, u32 end_key) {
        const bool has_rows = team_row < rows;  // a team without any still copies and meets the barriers
        start(first_key, end_key);
        for (u32 key = first_key, stage = 0; key < end_key; key += TILE_KEYS, stage = (stage + 1) % STAGES) {
            // After the barrier this tile has landed, and the last tile's stage and partial logits are free.
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fetch_tile((stage + STAGES - 1) % STAGES, key + (STAGES - 1) * TILE_KEYS, end_key);
            const u32 s_tile = shared_address(s_ring) + stage * TILE_BYTES;
            if (has_rows) publish_partial_logits(s_tile);
            __syncthreads();
            if (!has_rows) continue;
            Floats<4> tile[LOGIT_BLOCKS];
#pragma unroll
            for (int block = 0; block < LOGIT_BLOCKS; ++block) tile[block] = gather_logits(block, key);
            update_softmax(tile);
            accumulate(s_tile, tile);
        }
        __syncthreads();  // `finish` reuses the ring
    }

    // Copies eight staged rows of this member's channels to `g_rows`, which are `stride` apart.
    template <class Out>
    DEVICE void write_rows(const float* s_rows, u32 first_row, Out* g_rows, u64 stride) {
        constexpr int N = VECTOR<Out>;
        const u32 vectors = min(8u, rows - first_row) * (SLICE / N);
#pragma unroll 1
        for (u32 vector = lane; vector < vectors; vector += WARP) {
            const u32 row = vector / (SLICE / N), column = vector % (SLICE / N) * N;
            store(g_rows + batch_row(first_row + row) * stride + member * SLICE + column,
                  load<N>(s_rows + row * PITCH + column));
        }
    }

    // Normalises the rows, and turns fragments into 16-byte stores by way of the idle ring.
    DEVICE void finish() {
        static_assert(THREADS / WARP * 8 * PITCH * sizeof(float) <= RING_BYTES);
        float* s_rows = reinterpret_cast<float*>(s_ring) + warp * 8 * PITCH;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 first_row = team_row + 8 * half, row = first_row + lane / 4;
            if (first_row >= rows) break;
            const Softmax total = {softmax[half].max, lane_sum<4>(softmax[half].sum)};
            if (member == 0 && lane % 4 == 0 && row < rows) {
                if (p.splits == 1) p.lse[batch_row(row)] = natural_lse(total);
                else p.split_softmax[batch_row(row) * p.splits + split] = total;
            }
            const float inverse = total.sum == 0.0f ? 0.0f : 1.0f / total.sum;
#pragma unroll
            for (int block = 0; block < SLICE / 8; ++block) {
                const Floats<2> pair = {{output[block][2 * half], output[block][2 * half + 1]}};
                store(s_rows + lane / 4 * PITCH + block * 8 + lane % 4 * 2, scaled(inverse, pair));
            }
            __syncwarp();
            if (p.splits == 1) write_rows(s_rows, first_row, p.out, p.out_stride);
            else write_rows(s_rows, first_row, p.split_out + split * VALUE_WIDTH, p.splits * VALUE_WIDTH);
            __syncwarp();
        }
    }

    DEVICE void run() {
        // Whole tiles are dealt out evenly. Lengths are read here, so a captured launch can be replayed with others.
        const u32 length = p.lengths[sequence];
        const u32 tiles = (length + TILE_KEYS - 1) / TILE_KEYS, share = tiles / p.splits, extra = tiles % p.splits;
        const u32 first_key = (split * share + min(split, extra)) * TILE_KEYS;
        const u32 end_key = min(length, first_key + (share + (split < extra)) * TILE_KEYS);
        if (first_key >= end_key && p.splits > 1) {
            const u32 row = block_row + threadIdx.x;
            if (threadIdx.x < ROWS && row < rows) {
                p.split_softmax[batch_row(row) * p.splits + split] = {minus_infinity(), 0.0f};
            }
            return;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int query = (team_row + 8 * half + lane / 4) / p.heads;
            visible[half] = int(length) - int(p.queries) + query + 1;
            softmax[half] = {minus_infinity(), 0.0f};
        }
#pragma unroll
        for (auto& block : output) block = {};
        if (first_key < end_key) attend(first_key, end_key);
        finish();
    }
};

constexpr int COMBINE_THREADS = VALUE_WIDTH / 8;

// One block per row. A split without keys left its output unwritten, so it is skipped and not weighted by 0.
template <class T> DEVICE void combine(const Params<T>& p) {
    const u64 row = blockIdx.x;
    const Softmax* g_softmax = p.split_softmax + row * p.splits;
    const float* g_out = p.split_out + row * p.splits * VALUE_WIDTH + threadIdx.x * 8;

    Softmax total = {minus_infinity(), 0.0f};
#pragma unroll 1
    for (u32 split = threadIdx.x % WARP; split < p.splits; split += WARP) {
        total.max = fmaxf(total.max, g_softmax[split].max);
    }
    total.max = lane_max(total.max);

    Floats<8> out = {};
#pragma unroll 4
    for (u32 split = 0; split < p.splits; ++split) {
        const Softmax part = g_softmax[split];
        if (part.sum == 0.0f) continue;
        const float weight = part.sum * exp2_approx(part.max - total.max);
        total.sum += weight;
        add_scaled(out, weight, load<8>(g_out + u64(split) * VALUE_WIDTH));
    }
    store(p.out + row * p.out_stride + threadIdx.x * 8, scaled(total.sum == 0.0f ? 0.0f : 1.0f / total.sum, out));
    if (threadIdx.x == 0) p.lse[row] = natural_lse(total);
}

extern __shared__ __align__(128) char s_dynamic[];

#define DECODE_ENTRY(T, ROWS, MEMBERS)                                                     \
    extern "C" __global__ void __launch_bounds__(ROWS / TEAM_ROWS * MEMBERS * WARP, 1)     \
        mla_decode_rows##ROWS##_##T(const Params<T> p) {                                   \
        Decoder<T, ROWS / TEAM_ROWS, MEMBERS>{p, s_dynamic}.run();                         \
    }
#define ENTRIES(T)         \
    DECODE_ENTRY(T, 16, 4) \
    DECODE_ENTRY(T, 32, 4) \
    DECODE_ENTRY(T, 64, 2) \
    extern "C" __global__ void __launch_bounds__(COMBINE_THREADS) mla_combine_##T(const Params<T> p) { combine(p); }
FOR_HALF_TYPES(ENTRIES)
