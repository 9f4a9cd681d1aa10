// indexer/topk: the exact top_k of each row of scores, in ascending order of index. Ties go to the lower index.
//
//   Bytes     An element per score, and 4 * top_k per row. What shared memory cannot hold is read from L2 in each pass.
//   FLOPs     About 10 per score and pass, in up to six passes.
//   Limit     Memory for many rows. With few rows, the instruction rate of one SM.
//   Schedule  One block takes each row, by radix_select.cuh.

#include "radix_select.cuh"

#define ENTRY(T) SELECTION_ENTRY(indexer_topk, T, OneBlock)
FOR_ALL_TYPES(ENTRY)
