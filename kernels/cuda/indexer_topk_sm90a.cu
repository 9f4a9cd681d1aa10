// indexer/topk on Hopper.
//
//   Bytes     As in indexer_topk.cu.
//   FLOPs     Likewise.
//   Limit     Memory for many rows. With few rows, the latency of a pass: two block barriers and one of the cluster.
//   Schedule  Up to 8 blocks of a cluster share each row, so that few rows still fill the GPU. After each pass of
//             radix_select.cuh, every block writes its counts into the shared memory of all.

#include "cluster.cuh"
#include "radix_select.cuh"

struct Cluster {
    static constexpr int MAX_PARTS = 8;

    DEVICE static u32 part() { return blockIdx.y; }
    DEVICE static u32 parts() { return gridDim.y; }
    // A block's shared memory cannot be reached before the block has started.
    DEVICE static void start() { arrive_in_cluster(); }
    DEVICE static void await_start() { wait_for_cluster(); }
    DEVICE static void publish(u32& s_target, u32 value) {
#pragma unroll 1
        for (u32 rank = 0; rank < parts(); ++rank) store_in(rank, &s_target, value);
    }
    DEVICE static void sync() { sync_cluster(); }
};

#define ENTRY(T) SELECTION_ENTRY(indexer_topk_sm90a, T, Cluster)
FOR_ALL_TYPES(ENTRY)
