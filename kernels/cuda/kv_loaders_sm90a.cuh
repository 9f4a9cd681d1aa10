// The producers of latent_attention_sm90a.cuh, which bring a split's KV entries into shared memory, half a tile at a
// time. Only two tiles fit there, which is too little to hide the latency of memory. So each producer also asks L2 for
// the entries of a later tile.
#pragma once

#include "hopper.cuh"
#include "kv_formats.cuh"
#include "split_attention.cuh"

constexpr int TILE_KEYS = 64;
constexpr int TILE_BOXES = 9;
// A tile's first half holds consumer 0's channels. The second holds consumer 1's, and then any RoPE channels.
constexpr int HALF_BOXES = 4;

struct KvBuffers {
    Box<TILE_KEYS> tiles[CONSUMERS][TILE_BOXES];
    float masks[CONSUMERS][TILE_KEYS];  // -inf for a gap in a list, whose row is zeros; part of the second half
    PipelineStage halves[CONSUMERS][2];
};

template <class Format, class Keys> struct KvLoader {
    static constexpr int BOXES = Format::WIDTH / 64;
    static constexpr bool NEEDS_PROXY_FENCE = false, LOADS_WHOLE_PAGES = false;
    static_assert(Format::WIDTH % 64 == 0 && BOXES <= TILE_BOXES, "a KV entry is whole boxes of 128 bytes");

    const Keys& keys;
    const TensorMap& map;
    KvBuffers& kv;
    const KvSplit& split;
    u32& uses;
    const typename Keys::Locator locator{keys, split.sequence, split.end_key};

    DEVICE static constexpr int end_box(int half) { return half ? BOXES : HALF_BOXES; }

    DEVICE void set_mask(u32 buffer, u32 row, int found) const {
        if (Keys::HAS_GAPS) kv.masks[buffer][row] = found >= 0 ? 0.0f : minus_infinity();
    }

    // Calls load(buffer, first key) for each tile.
    template <class Load> DEVICE void for_each_tile(Load load) const {
#pragma unroll 1
        for (u32 key = split.first_key, buffer = 0; key < split.end_key; key += TILE_KEYS, buffer ^= 1) {
            load(buffer, key);
            uses ^= 1 << buffer;
        }
    }
};

// A 16-bit paged KV cache, by TMA. Each lane takes one page of the tile, or two pages of one token.
struct PageLoader : KvLoader<Plain<576>, PagedKeys> {
    static constexpr int THREADS = 1, REGISTERS = 40;
    static constexpr bool LOADS_WHOLE_PAGES = true;

    DEVICE void load_split() const {
        const u32 page_keys = min(TILE_KEYS, 1 << keys.log2_page_size);
        const u32 rows[2] = {lane_index() * page_keys, (lane_index() + WARP) * page_keys};
        for_each_tile([&](u32 buffer, u32 first_key) {
            // TMA zero-fills a box at a negative slot. The lookups come before the waits, which hide them.
            int slots[2];
#pragma unroll
            for (int own = 0; own < 2; ++own) {
                const u32 key = first_key + rows[own];
                const int page = rows[own] < TILE_KEYS ? locator.look_up(key) : -1;
                slots[own] = page < 0 ? -TILE_KEYS : locator.slot_of(key, page).slot;
            }
            const u32 later_key = first_key + CONSUMERS * TILE_KEYS + rows[0];
            const int later_page = rows[0] < TILE_KEYS ? locator.look_up(later_key) : -1;
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                PipelineStage& pipe = kv.halves[buffer][half];
                pipe.acquire(uses >> buffer);
                const u32 bytes = (end_box(half) - half * HALF_BOXES) * sizeof(Box<TILE_KEYS>);
                if (lane_index() == 0) pipe.full.arrive_expect_tx(bytes);
#pragma unroll
                for (int own = 0; own < 2; ++own) {
                    if (rows[own] >= TILE_KEYS) break;
#pragma unroll
                    for (int box = half * HALF_BOXES; box < end_box(half); ++box) {
                        tma_load(kv.tiles[buffer][box].chunks[rows[own]], map, 64 * box, slots[own], 0, pipe.full);
                    }
                }
            }
            if (later_page < 0) return;
            bulk_prefetch(Plain<576>::entry(locator.slot_of(later_key, later_page)), page_keys * Plain<576>::BYTES);
        });
    }
};

// The loaders below give each KV entry to several threads, and take PASSES to cover a tile.
template <class Format, class Keys, int ENTRY_THREADS> struct GatheringLoader : KvLoader<Format, Keys> {
    static constexpr int THREADS = WARPGROUP, PASSES = TILE_KEYS * ENTRY_THREADS / THREADS;
    struct Found { int passes[PASSES]; };

    DEVICE static u32 row_of(int pass) { return (pass * THREADS + threadIdx.x % THREADS) / ENTRY_THREADS; }

    DEVICE Found look_up_tile(u32 first_key) const {
        Found found;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) found.passes[pass] = this->locator.look_up(first_key + row_of(pass));
        return found;
    }

    DEVICE void prefetch_tile(u32 first_key, const Found& found) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if (found.passes[pass] < 0) continue;
            const char* g_entry = Format::entry(this->locator.slot_of(first_key + row_of(pass), found.passes[pass]));
#pragma unroll
            for (int first = 0; first < Format::BYTES + 127; first += 128 * ENTRY_THREADS) {
                const u32 offset = first + threadIdx.x % ENTRY_THREADS * 128;
                if (offset < Format::BYTES + 127) prefetch_line(g_entry + min(offset, Format::BYTES - 1));
            }
        }
    }

    // Calls load(buffer, first key, this tile's lookups, the next tile's). The lookups run two tiles ahead.
    template <class Load> DEVICE void for_each_found_tile(Found found, Load load) const {
        Found next = look_up_tile(this->split.first_key + TILE_KEYS);
        this->for_each_tile([&](u32 buffer, u32 first_key) {
            const Found later = look_up_tile(first_key + 2 * TILE_KEYS);
            prefetch_tile(first_key + TILE_KEYS, next);
            load(buffer, first_key, found, next);
            found = next, next = later;
        });
    }
};

// Listed 16-bit entries, by cp.async. Eight threads copy each entry, 128 bytes at a time.
template <class Format> struct CopyingLoader : GatheringLoader<Format, ListedKeys, 8> {
    static constexpr int REGISTERS = 88;
    static constexpr bool NEEDS_PROXY_FENCE = true;

    DEVICE void load_split() const {
        const auto first = this->look_up_tile(this->split.first_key);
        this->for_each_found_tile(first, [&](u32 buffer, u32 first_key, const auto& found, const auto&) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                this->kv.halves[buffer][half].acquire(this->uses >> buffer);
#pragma unroll
                for (int pass = 0; pass < this->PASSES; ++pass) {
                    const u32 row = this->row_of(pass), chunk = threadIdx.x % 8;
                    const char* g_entry = Format::entry(this->locator.slot_of(first_key + row, found.passes[pass]));
#pragma unroll
                    for (int box = half * HALF_BOXES; box < this->end_box(half); ++box) {
                        copy_async(shared_address(&this->kv.tiles[buffer][box].chunk(row, chunk)),
                                   g_entry + 128 * box + 16 * chunk, found.passes[pass] >= 0 ? 16 : 0);
                    }
                    if (half == 1) this->set_mask(buffer, row, found.passes[pass]);
                }
                this->kv.halves[buffer][half].full.arrive_after_copies();
            }
        });
    }
};

// FP8 entries, through registers. Four threads convert each entry, 16 values of each box apiece. A step is one half of
// the entries of one pass, and its loads are in flight during the step before it.
template <class T, class Format, class Keys> struct ConvertingLoader : GatheringLoader<Format, Keys, 4> {
    static constexpr int REGISTERS = 120;

    struct Fetched {
        Words<4> codes[HALF_BOXES + 1], rope[2];
        typename Format::Scales scales;
    };

    // Neighbouring rows take the two halves of the RoPE channels in opposite order, which avoids bank conflicts.
    DEVICE static u32 rope_chunk(int i) { return threadIdx.x % 8 ^ 4 * i; }

    DEVICE Fetched fetch(u32 key, int found, int half) const {
        Fetched fetched = {};
        if (found < 0) return fetched;
        const Slot at = this->locator.slot_of(key, found);
        const char* g_entry = Format::entry(at);
#pragma unroll
        for (int box = half * HALF_BOXES; box < this->end_box(half); ++box) {
            if (box < Format::CODE_GROUPS) {
                fetched.codes[box - half * HALF_BOXES] = load_words<4>(g_entry + 64 * box + threadIdx.x % 4 * 16);
                continue;
            }
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                fetched.rope[i] = load_words<4>(g_entry + Format::ROPE_OFFSET + 16 * rope_chunk(i));
            }
        }
        fetched.scales = Format::scales(at);
        return fetched;
    }

    DEVICE void convert(const Fetched& fetched, Box<TILE_KEYS>* s_tile, u32 row, int half) const {
#pragma unroll
        for (int box = half * HALF_BOXES; box < this->end_box(half); ++box) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const u32* codes = fetched.codes[box - half * HALF_BOXES].words + 2 * i;
                if (box < Format::CODE_GROUPS) {
                    s_tile[box].chunk(row, threadIdx.x % 4 * 2 + i) =
                        Format::template convert<T>({{codes[0], codes[1]}}, fetched.scales, box);
                } else {
                    s_tile[box].chunk(row, rope_chunk(i)) = convert_rope<T>(fetched.rope[i]);
                }
            }
        }
    }

    DEVICE void load_split() const {
        static_assert(GatheringLoader<Format, Keys, 4>::PASSES == 2, "a tile takes four steps");
        const auto first = this->look_up_tile(this->split.first_key);
        Fetched fetched = fetch(this->split.first_key + this->row_of(0), first.passes[0], 0);
        this->for_each_found_tile(first, [&](u32 buffer, u32 first_key, const auto& found, const auto& next) {
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const int half = step / 2, pass = step % 2;
                const u32 key = first_key + this->row_of(1 - pass);
                const Fetched ahead = step < 3 ? fetch(key, found.passes[1 - pass], (step + 1) / 2)
                                               : fetch(key + TILE_KEYS, next.passes[0], 0);
                PipelineStage& pipe = this->kv.halves[buffer][half];
                if (pass == 0) pipe.acquire(this->uses >> buffer);
                convert(fetched, this->kv.tiles[buffer], this->row_of(pass), half);
                if (half == 1) this->set_mask(buffer, this->row_of(pass), found.passes[pass]);
                if (pass == 1) {
                    fence_async_proxy();
                    pipe.full.arrive();
                }
                fetched = ahead;
            }
        });
    }
};
