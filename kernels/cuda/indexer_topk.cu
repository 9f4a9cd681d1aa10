// indexer/topk: the exact top_k of each row of scores, in ascending order of index. Ties go to the lower index.
//
//   Bytes     An element per score, and 4 * top_k per row. What shared memory cannot hold is read from L2 in each pass.
//   FLOPs     About 10 per score and pass, in up to six passes.
//   Limit     Memory for many rows. With few rows, the instruction rate of one SM.
//   Schedule  A block per row radix-selects the top_k-th score, a byte at a time from the highest. Each pass builds its
//             histogram from all scores again, so there is no candidate buffer to overflow. Every lane has its own
//             counters, in its own bank, so clustered scores cost no more than spread ones. A last pass writes the
//             selected indices in ascending order.

#include "async_copy.cuh"

constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;
constexpr int BINS = 256;
constexpr int WARP_BINS = BINS / WARPS;
static_assert(WARPS == 16 && WARP_BINS == 16, "find_bin takes 16 counts, of warps or of a warp's bins");
static_assert(BINS == 1 << 8, "each pass selects one byte of the key");
static_assert(BINS * WARP >= 8192, "the counters are reused for the ids of the contract's largest top_k");

template <class T> struct Params {
    const T* scores;        // [rows, width]
    const int* lengths;     // [rows]
    const int* row_starts;  // [rows], or null for zeros
    int* ids;               // [rows, top_k], counted from the row's start
    u64 scores_stride;
    u32 top_k;              // at most BINS * WARP
    u32 capacity;           // of `s_cached`, in vectors
};

struct Scratch {
    u32 counters[BINS][WARP];  // reused for the ids in the last pass
    u32 bin_counts[WARPS][WARP_BINS], warp_counts[WARPS];
    u32 above[WARPS], equal[WARPS];
};
static_assert(sizeof(Scratch) <= 34 * 1024, "the launcher reserves 34 KiB of shared memory beside the cached row");

extern __shared__ __align__(16) Words<4> s_cached[];

// How many leading bytes of an element's float32 value can be nonzero.
template <class T> constexpr int KEY_BYTES = 4;
template <> constexpr int KEY_BYTES<fp16> = 3;
template <> constexpr int KEY_BYTES<bf16> = 2;

// Returns which of 16 counts, from the last down, holds the `wanted`-th item. `wanted` becomes its rank in that bin.
DEVICE u32 find_bin(const u32* s_counts, u32& wanted) {
    const u32 own = s_counts[15 - lane_index() % 16], reached = warp_inclusive_sum(own);
    const u32 passed = __popc(__ballot_sync(FULL_MASK, reached < wanted) & 0x7fff);
    wanted -= __shfl_sync(FULL_MASK, reached - own, passed);
    return 15 - passed;
}

template <class T> struct Selection {
    static constexpr int N = VECTOR<T>;

    const Params<T>& p;
    Scratch& scratch;
    // Vectors are aligned, so the first one has `skipped` scores from before the row's start.
    const u32 start = p.row_starts ? p.row_starts[blockIdx.x] : 0, skipped = start % N;
    const T* const g_row = p.scores + blockIdx.x * p.scores_stride + (start - skipped);
    const u32 length = p.lengths[blockIdx.x], vectors = ceil_div(skipped + length, N);
    // Shared memory caches the row's tail, because only cp.async can stop in the middle of a vector.
    const u32 first_cached = vectors - min(vectors, p.capacity);

    DEVICE void fetch() const {
#pragma unroll 1
        for (u32 vector = first_cached + threadIdx.x; vector < vectors; vector += THREADS) {
            const u32 present = min(skipped + length - vector * N, N) * sizeof(T);
            copy_async(shared_address(s_cached + (vector - first_cached)), g_row + vector * N, present);
        }
        commit_copies();
#pragma unroll 1
        for (u32 bin = warp_index(); bin < BINS; bin += WARPS) scratch.counters[bin][lane_index()] = 0;
        wait_for_copies<0>();
        __syncthreads();
    }

    // Calls visit(first index, keys) with whole warps, each on its own contiguous part of the row. Radix keys are
    // ordered as the scores are, and are 0 for -inf, for NaN and outside the row.
    template <class Visit> DEVICE void sweep(Visit visit) const {
        const u32 share = ceil_div(vectors, THREADS) * WARP, end = min(vectors, (warp_index() + 1) * share);
#pragma unroll 1
        for (u32 first = warp_index() * share; first < end; first += WARP) {
            const u32 vector = first + lane_index();
            Floats<N> scores = {};
            if (vector < first_cached) scores = load<N>(g_row + vector * N);
            else if (vector < vectors) scores = load<N>(reinterpret_cast<const T*>(s_cached + (vector - first_cached)));
            const u32 first_index = vector * N - skipped;  // wraps past `length` before the row's start
            u32 keys[N];
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const u32 bits = __float_as_uint(scores[i]), ordered = bits ^ (int(bits) >> 31 | 0x80000000u);
                const bool is_valid = first_index + i < length && scores[i] > minus_infinity();
                keys[i] = is_valid ? ordered >> (32 - 8 * KEY_BYTES<T>) : 0;
            }
            visit(first_index, keys);
        }
    }

    // The key of the top_k-th score, or 0 if there are fewer. `wanted` becomes the number of its ties to take.
    DEVICE u32 find_threshold(u32& wanted) const {
        u32 prefix = 0;
#pragma unroll 1
        for (int shift = 8 * KEY_BYTES<T> - 8; shift >= 0; shift -= 8) {
            sweep([&](u32, const u32 (&keys)[N]) {
#pragma unroll
                for (const u32 key : keys) {
                    const u32 bin = (key >> shift) - prefix * BINS;
                    if (bin < BINS) atomicAdd(&scratch.counters[bin][lane_index()], 1);
                }
            });
            __syncthreads();
            u32 total = 0;
#pragma unroll 1
            for (u32 bin = 0; bin < WARP_BINS; ++bin) {
                u32& counter = scratch.counters[warp_index() * WARP_BINS + bin][lane_index()];
                total += scratch.bin_counts[warp_index()][bin] = __reduce_add_sync(FULL_MASK, counter);
                counter = 0;
            }
            scratch.warp_counts[warp_index()] = total;
            __syncthreads();
            const u32 warp = find_bin(scratch.warp_counts, wanted);
            prefix = prefix * BINS + warp * WARP_BINS + find_bin(scratch.bin_counts[warp], wanted);
        }
        return prefix;
    }

    DEVICE void run() const {
        fetch();
        u32 wanted = p.top_k;
        const u32 threshold = find_threshold(wanted), ties = threshold ? wanted : 0;

        u32 above = 0, equal = 0;
        sweep([&](u32, const u32 (&keys)[N]) {
#pragma unroll
            for (const u32 key : keys) above += key > threshold, equal += key == threshold;
        });
        scratch.above[warp_index()] = __reduce_add_sync(FULL_MASK, above);
        scratch.equal[warp_index()] = __reduce_add_sync(FULL_MASK, equal);
        __syncthreads();
        const auto before = [](const u32* s_counts, u32 warp) {
            return __reduce_add_sync(FULL_MASK, lane_index() < warp ? s_counts[lane_index()] : 0);
        };
        above = before(scratch.above, warp_index()), equal = before(scratch.equal, warp_index());

        u32* const s_ids = scratch.counters[0];
        sweep([&](u32 first, const u32 (&keys)[N]) {
            u32 own = 0;  // those above in the low half, and ties in the high half
#pragma unroll
            for (const u32 key : keys) own += key > threshold ? 1 : key == threshold ? 1 << 16 : 0;
            const u32 reached = warp_inclusive_sum(own), all = __shfl_sync(FULL_MASK, reached, WARP - 1);
            u32 next_above = above + (reached - own & 0xffff), next_equal = equal + (reached - own >> 16);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const bool is_above = keys[i] > threshold, is_tie = keys[i] == threshold;
                if (is_above || is_tie && next_equal < ties) s_ids[next_above + min(next_equal, ties)] = first + i;
                next_above += is_above, next_equal += is_tie;
            }
            above += all & 0xffff, equal += all >> 16;
        });
        const u32 selected = before(scratch.above, WARPS) + ties;
        __syncthreads();
#pragma unroll 1
        for (u32 position = threadIdx.x; position < p.top_k; position += THREADS) {
            p.ids[u64(blockIdx.x) * p.top_k + position] = position < selected ? int(s_ids[position]) : -1;
        }
    }
};

#define ENTRY(T)                                                                                   \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) indexer_topk_##T(const Params<T> p) { \
        __shared__ Scratch s_scratch;                                                              \
        Selection<T>{p, s_scratch}.run();                                                          \
    }
FOR_ALL_TYPES(ENTRY)
