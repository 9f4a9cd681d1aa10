// Which entries of a cache a sequence attends to.
#pragma once

#include "common.cuh"

// Entry `slot` of the pool at `cache`, if `slot` is not negative.
struct Slot {
    const char* cache;
    i64 slot;
    u32 log2_page_size;
};

// Every token of a sequence, through its page table. The last keys are the queries' own.
struct PagedKeys {
    static constexpr bool HAS_GAPS = false;

    const char* cache;
    const int* page_table;  // [batch, max_pages]
    const int* lengths;     // [batch]
    u32 max_pages, log2_page_size, queries, heads;

    DEVICE u32 length(u32 sequence) const { return lengths[sequence]; }
    DEVICE int visible(u32 length, u32 row) const { return int(length) - int(queries) + int(row / heads) + 1; }

    DEVICE Slot locate(u32 sequence, u32 key, u32 end_key) const {
        if (key >= end_key) return {cache, -1, log2_page_size};
        const i64 page = page_table[u64(sequence) * max_pages + (key >> log2_page_size)];
        return {cache, page << log2_page_size | key & ((1u << log2_page_size) - 1), log2_page_size};
    }
};

// Slots of one cache, for each token. A slot of -1 is skipped.
struct SlotList {
    const char* cache;
    const int* slots;    // [tokens, width]
    const int* lengths;  // [tokens], or null if every list is full
    u32 width, log2_page_size;

    DEVICE u32 length(u32 token) const { return lengths ? lengths[token] : width; }
    DEVICE const int* list(u32 token) const { return slots + u64(token) * width; }
};

// One list after another. Each token is a sequence of its own.
struct ListedKeys {
    static constexpr bool HAS_GAPS = true;

    SlotList first, second;

    DEVICE u32 length(u32 token) const { return first.length(token) + second.length(token); }

    DEVICE Slot locate(u32 token, u32 key, u32 end_key) const {
        if (key >= end_key) return {first.cache, -1, 0};
        const u32 leading = first.length(token);
        const bool is_first = key < leading;
        const int* g_slot = is_first ? first.list(token) + key : second.list(token) + (key - leading);
        return {is_first ? first.cache : second.cache, *g_slot,
                is_first ? first.log2_page_size : second.log2_page_size};
    }
};
