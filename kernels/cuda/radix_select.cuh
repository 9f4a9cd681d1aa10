// Selects a row's top_k scores. Each block of a `Team` takes one contiguous part of the row.
//
// They radix-select the top_k-th score, a byte at a time from the highest. Each pass builds its histogram from all
// scores again, so there is no candidate buffer to overflow. Every lane has its own counters, in its own bank, so
// clustered scores cost no more than spread ones. A last pass writes the selected indices in ascending order.
#pragma once

#include "async_copy.cuh"

constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;
constexpr int BINS = 256;
constexpr int LANE_BINS = BINS / WARP;
static_assert(BINS == 1 << 8, "each pass selects one byte of the key");
static_assert(THREADS == 2 * BINS, "two threads add up each bin's counters");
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

// A histogram from which each lane can load 8 consecutive bins, in two halves, without bank conflicts.
struct Counts {
    u32 halves[2][BINS / 2 + 16];

    DEVICE u32& of(u32 bin) { return halves[bin / 4 % 2][bin / 8 * 4 + bin % 4]; }
};

template <int PARTS> struct alignas(16) Scratch {
    u32 counters[BINS][WARP];      // reused for the ids in the last pass
    Counts part_counts[2][PARTS];  // for even and odd passes, since another block may be a pass ahead
    u32 above[PARTS * WARPS], equal[PARTS * WARPS];
    u32 bin, wanted;
};
static_assert(sizeof(Scratch<1>) <= 35 * 1024, "the launcher reserves 35 KiB of shared memory beside the cached row");
static_assert(sizeof(Scratch<8>) <= 52 * 1024, "the launcher reserves 52 KiB on Hopper");

// The scratch, and then the cached vectors.
extern __shared__ __align__(16) char s_dynamic[];

// How many leading bytes of an element's float32 value can be nonzero.
template <class T> constexpr int KEY_BYTES = 4;
template <> constexpr int KEY_BYTES<fp16> = 3;
template <> constexpr int KEY_BYTES<bf16> = 2;

// The team of a row that one block takes.
struct OneBlock {
    static constexpr int MAX_PARTS = 1;

    DEVICE static u32 part() { return 0; }
    DEVICE static u32 parts() { return 1; }
    DEVICE static void start() {}
    DEVICE static void await_start() {}
    DEVICE static void publish(u32& s_target, u32 value) { s_target = value; }
    DEVICE static void sync() { __syncthreads(); }
};

template <class T, class Team> struct Selection {
    static constexpr int N = VECTOR<T>;

    const Params<T>& p;
    const u32 start = p.row_starts ? p.row_starts[blockIdx.x] : 0, length = p.lengths[blockIdx.x];
    Scratch<Team::MAX_PARTS>& scratch = *reinterpret_cast<Scratch<Team::MAX_PARTS>*>(s_dynamic);
    T* const s_cached = reinterpret_cast<T*>(&scratch + 1);
    // Vectors are aligned, so the first one has `skipped` scores from before the row's start.
    const u32 skipped = start % N, vectors = ceil_div(skipped + length, N);
    const T* const g_row = p.scores + blockIdx.x * p.scores_stride + (start - skipped);
    const u32 part_vectors = ceil_div(vectors, Team::parts());
    const u32 first_vector = min(vectors, Team::part() * part_vectors);
    const u32 end_vector = min(vectors, first_vector + part_vectors);
    // Shared memory caches the part's tail, because only cp.async can stop in the middle of a vector.
    const u32 first_cached = end_vector - min(end_vector - first_vector, p.capacity);

    DEVICE void clear_counters() const {
#pragma unroll
        for (int first = 0; first < BINS * WARP; first += 4 * THREADS) {
            store_words<4>(scratch.counters[0] + first + 4 * threadIdx.x, {});
        }
    }

    DEVICE void fetch() const {
#pragma unroll 1
        for (u32 vector = first_cached + threadIdx.x; vector < end_vector; vector += THREADS) {
            const u32 present = min(skipped + length - vector * N, N) * sizeof(T);
            copy_async(shared_address(s_cached + (vector - first_cached) * N), g_row + vector * N, present);
        }
        commit_copies();
        clear_counters();
        wait_for_copies<0>();
        __syncthreads();
    }

    // Calls visit(first index, keys) with whole warps, each on its own contiguous share of the part. Radix keys are
    // ordered as the scores are, and are 0 for -inf, for NaN and outside the part.
    template <class Visit> DEVICE void sweep(Visit visit) const {
        const u32 share = ceil_div(part_vectors, THREADS) * WARP, begin = first_vector + warp_index() * share;
#pragma unroll 2
        for (u32 first = begin; first < min(end_vector, begin + share); first += WARP) {
            const u32 vector = first + lane_index();
            Floats<N> scores = {};
            if (vector < first_cached) scores = load<N>(g_row + vector * N);
            else if (vector < end_vector) scores = load<N>(s_cached + (vector - first_cached) * N);
            const u32 first_index = vector * N - skipped;  // wraps past `length` before the row's start
            const u32 limit = vector < end_vector ? length : 0;
            u32 keys[N];
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const u32 bits = __float_as_uint(scores[i]), ordered = bits ^ (int(bits) >> 31 | 0x80000000u);
                const bool is_valid = first_index + i < limit && scores[i] > minus_infinity();
                keys[i] = is_valid ? ordered >> (32 - 8 * KEY_BYTES<T>) : 0;
            }
            visit(first_index, keys);
        }
    }

    // Adds up each bin's counters for the team, and clears them. The threads start at different banks.
    DEVICE void publish_counts(Counts& s_counts) const {
        const u32 bin = threadIdx.x / 2;
        u32 count = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            u32* const s_counters = scratch.counters[bin] + (threadIdx.x % 2 * 4 + (bin + i) % 4) * 4;
            for (const u32 counter : load_words<4>(s_counters).words) count += counter;
            store_words<4>(s_counters, {});
        }
        count += __shfl_xor_sync(FULL_MASK, count, 1);
        if (threadIdx.x % 2 == 0) Team::publish(s_counts.of(bin), count);
    }

    // Returns which bin, from the last down, holds the `wanted`-th item, or 0 if there are fewer. `wanted` becomes its
    // rank in that bin. A warp computes this, and lane l takes the l-th highest 8 bins.
    DEVICE u32 find_bin(Counts (&s_counts)[Team::MAX_PARTS], u32& wanted) const {
        const u32 first_bin = BINS - LANE_BINS * (lane_index() + 1);
        u32 counts[LANE_BINS] = {}, own = 0;
#pragma unroll 2
        for (u32 part = 0; part < Team::parts(); ++part) {
            const Words<4> halves[2] = {load_words<4>(&s_counts[part].of(first_bin)),
                                        load_words<4>(&s_counts[part].of(first_bin + 4))};
#pragma unroll
            for (int i = 0; i < LANE_BINS; ++i) counts[i] += halves[i / 4].words[i % 4];
        }
#pragma unroll
        for (const u32 count : counts) own += count;
        const u32 reached = warp_inclusive_sum(own);
        const u32 holder = __popc(__ballot_sync(FULL_MASK, reached < wanted) & 0x7fffffff);
        u32 rank = wanted - (reached - own), bin = first_bin + LANE_BINS - 1;
#pragma unroll
        for (int i = LANE_BINS - 1; i > 0; --i) {
            if (bin == first_bin + i && counts[i] < rank) rank -= counts[i], --bin;
        }
        wanted = __shfl_sync(FULL_MASK, rank, holder);
        return __shfl_sync(FULL_MASK, bin, holder);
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
            auto& s_counts = scratch.part_counts[shift / 8 % 2];
            publish_counts(s_counts[Team::part()]);
            Team::sync();
            if (warp_index() == 0) {
                const u32 bin = find_bin(s_counts, wanted);
                if (lane_index() == 0) scratch.bin = bin, scratch.wanted = wanted;
            }
            __syncthreads();
            prefix = prefix * BINS + scratch.bin, wanted = scratch.wanted;
        }
        return prefix;
    }

    // The sum of the counts of the team's first `warps` warps.
    DEVICE static u32 before(const u32* s_counts, u32 warps) {
        u32 sum = 0;
#pragma unroll
        for (int first = 0; first < Team::MAX_PARTS * WARPS; first += WARP) {
            if (first + lane_index() < warps) sum += s_counts[first + lane_index()];
        }
        return __reduce_add_sync(FULL_MASK, sum);
    }

    DEVICE void run() const {
        Team::start();
        fetch();
        Team::await_start();
        select([](u32 index) { return index; });
    }

    // Writes `id_of` each selected index. The scores must be in place, and the counters clear.
    template <class Id> DEVICE void select(Id id_of) const {
        u32 wanted = p.top_k;
        const u32 threshold = find_threshold(wanted), ties = threshold ? wanted : 0;

        u32 above = 0, equal = 0;
        sweep([&](u32, const u32 (&keys)[N]) {
#pragma unroll
            for (const u32 key : keys) above += key > threshold, equal += key == threshold;
        });
        const u32 first_warp = Team::part() * WARPS, warp = first_warp + warp_index();
        above = __reduce_add_sync(FULL_MASK, above), equal = __reduce_add_sync(FULL_MASK, equal);
        const bool is_tie = lane_index() == 1;
        if (lane_index() < 2) Team::publish((is_tie ? scratch.equal : scratch.above)[warp], is_tie ? equal : above);
        Team::sync();
        above = before(scratch.above, warp), equal = before(scratch.equal, warp);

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
        const auto selected_before = [&](u32 warps) {
            return before(scratch.above, warps) + min(before(scratch.equal, warps), ties);
        };
        // The last block also fills the unused positions.
        const u32 begin = selected_before(first_warp), selected = selected_before(first_warp + WARPS);
        const u32 end = Team::part() + 1 == Team::parts() ? p.top_k : selected;
        __syncthreads();
#pragma unroll 1
        for (u32 position = begin + threadIdx.x; position < end; position += THREADS) {
            p.ids[u64(blockIdx.x) * p.top_k + position] = position < selected ? int(id_of(s_ids[position])) : -1;
        }
    }
};

#define SELECTION_ENTRY(NAME, T, TEAM)                                                       \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) NAME##_##T(const Params<T> p) { \
        Selection<T, TEAM>{p}.run();                                                         \
    }
