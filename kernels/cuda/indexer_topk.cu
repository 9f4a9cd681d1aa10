// indexer/topk: the exact top_k of each row of scores, in ascending order of index. Ties go to the lower index.
//
//   Bytes     An element per score, and 4 * top_k per row. What shared memory cannot hold is read from L2 in each pass.
//   FLOPs     About 10 per score and pass, in up to six passes.
//   Limit     Memory for many rows. With few rows, the instruction rate of one SM.
//   Schedule  One block takes each row, by radix_select.cuh.

#include "radix_select.cuh"

struct OneBlock {
    static constexpr int MAX_PARTS = 1;

    DEVICE static u32 part() { return 0; }
    DEVICE static u32 parts() { return 1; }
    DEVICE static void start() {}
    DEVICE static void await_start() {}
    DEVICE static void publish(u32& s_target, u32 value) { s_target = value; }
    DEVICE static void sync() { __syncthreads(); }
};

#define ENTRY(T) SELECTION_ENTRY(indexer_topk, T, OneBlock)
FOR_ALL_TYPES(ENTRY)
