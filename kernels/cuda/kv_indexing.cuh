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

    // The load that `slot_of` needs, which can therefore be started early. It is negative for an absent key.
    DEVICE int look_up(u32 sequence, u32 key, u32 end_key) const {
        return key < end_key ? page_table[u64(sequence) * max_pages + (key >> log2_page_size)] : -1;
    }
    DEVICE Slot slot_of(u32, u32 key, i64 page) const {
        return {cache, page << log2_page_size | key & ((1u << log2_page_size) - 1), log2_page_size};
    }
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

    DEVICE int look_up(u32 token, u32 key, u32 end_key) const {
        if (key >= end_key) return -1;
        const u32 leading = first.length(token);
        return *(key < leading ? first.list(token) + key : second.list(token) + (key - leading));
    }
    DEVICE Slot slot_of(u32 token, u32 key, i64 slot) const {
        const bool is_first = key < first.length(token);
        return {is_first ? first.cache : second.cache, slot, is_first ? first.log2_page_size : second.log2_page_size};
    }
};

template <class Keys> DEVICE Slot locate_key(const Keys& keys, u32 sequence, u32 key, u32 end_key) {
    return keys.slot_of(sequence, key, keys.look_up(sequence, key, end_key));
}
