// A compressor's inputs, and the ring buffers that keep them for later calls.
#pragma once

#include "common.cuh"

struct Tokens {
    const float* values;   // [tokens, projected]
    const float* gates;    // [tokens, projected]
    const i64* positions;  // [tokens]
    const int* sequences;  // [tokens]: each one's ring buffer; a sequence's tokens are consecutive
    u32 count, projected;
    u64 ring_slots;        // a position's slot is its remainder by this

    // The offset of a position's values in rings [sequences, slots, 2, projected]. Its gates follow.
    DEVICE u64 in_ring(u32 sequence, u32 position) const {
        return (sequence * ring_slots + position % u32(ring_slots)) * 2 * projected;
    }
};
