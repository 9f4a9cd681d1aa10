// Maps a sequence's keys to slots of a KV cache: through a page table, or through lists of indices.
#pragma once

#include "common.cuh"

// KV entry `slot` of the cache at `cache`. A negative slot means that the key is absent.
struct Slot {
    const char* cache;
    i64 slot;
    u32 log2_page_size;
};

// Dense attention: every token of a sequence. The last keys are the queries' own. Engines call `page_table` and
// `lengths` block_table and cache_seqlens.
struct PagedKeys {
    static constexpr bool HAS_GAPS = false;

    const char* cache;
    const int* page_table;  // [batch, max_pages]
    const int* lengths;     // [batch]
    u32 max_pages, log2_page_size, queries, heads;

    DEVICE u32 length(u32 sequence) const { return lengths[sequence]; }
    DEVICE int visible(u32 length, u32 row) const { return int(length) - int(queries) + int(row / heads) + 1; }

    // One sequence's keys before `end_key`. `look_up` is the load that `slot_of` needs, so it can be started early.
    struct Locator {
        const PagedKeys& keys;
        const u32 sequence, end_key;

        DEVICE int look_up(u32 key) const {
            return key < end_key ? keys.page_table[u64(sequence) * keys.max_pages + (key >> keys.log2_page_size)] : -1;
        }
        DEVICE Slot slot_of(u32 key, i64 page) const {
            const u32 shift = keys.log2_page_size;
            return {keys.cache, page << shift | key & ((1u << shift) - 1), shift};
        }
    };
};

// Each token's list of slots in one KV cache. A slot of -1 is skipped.
struct SlotList {
    const char* cache;
    const int* slots;    // [tokens, width]
    const int* lengths;  // [tokens], or null if every list is full
    u32 width, log2_page_size;

    DEVICE u32 length(u32 token) const { return lengths ? lengths[token] : width; }
    DEVICE const int* list(u32 token) const { return slots + u64(token) * width; }
};

// Sparse attention: the keys of `first`, and then those of `second`. Each token counts as a sequence.
struct ListedKeys {
    static constexpr bool HAS_GAPS = true;

    SlotList first, second;

    DEVICE u32 length(u32 token) const { return first.length(token) + second.length(token); }

    struct Locator {
        const ListedKeys& keys;
        const u32 token, end_key;
        const u32 leading = keys.first.length(token);

        DEVICE int look_up(u32 key) const {
            if (key >= end_key) return -1;
            return *(key < leading ? keys.first.list(token) + key : keys.second.list(token) + (key - leading));
        }
        DEVICE Slot slot_of(u32 key, i64 slot) const {
            const bool is_first = key < leading;
            return {is_first ? keys.first.cache : keys.second.cache, slot,
                    is_first ? keys.first.log2_page_size : keys.second.log2_page_size};
        }
    };
};
