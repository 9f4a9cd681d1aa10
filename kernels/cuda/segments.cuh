// The tiling of ragged rows: segments, such as sequences or experts' rows, whose sizes only the device knows.
#pragma once

#include "common.cuh"

struct SegmentTile {
    u32 segment;
    u32 start, size;  // of the segment
    u32 first;        // the tile's first row within the segment

    DEVICE bool exists() const { return first < size; }
};

// Segment s owns the tiles from starts[s] / ROWS + s on. So rows / ROWS + segments tiles are enough for any sizes, and
// no prefix sum is needed. One whole warp must call this.
template <int ROWS> DEVICE SegmentTile find_tile(const int* g_starts, u32 segments, u32 tile) {
    u32 passed = 0;
#pragma unroll 1
    for (u32 next = 1 + lane_index(); next < segments; next += WARP) {
        passed += u32(g_starts[next]) / ROWS + next <= tile;
    }
    const u32 segment = __reduce_add_sync(FULL_MASK, passed), start = g_starts[segment];
    return {segment, start, g_starts[segment + 1] - start, (tile - segment - start / ROWS) * ROWS};
}
