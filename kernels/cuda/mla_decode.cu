// mla/decode: absorbed MLA over a paged KV cache.
//
//   Bytes     1152 per key, or 576 in FP8; 2176 per row; and 4112 more per row for each split of a split sequence.
//   FLOPs     2 * (576 + 512) per row and key, which is 1.9 * rows per byte.
//   Limit     Memory up to about 64 rows. Beyond that the tensor cores, and just as tightly the shared-memory
//             reads that feed them: one 512-byte ldmatrix for two mma.
//   Schedule  split_attention.cuh divides the keys among the blocks, and latent_attention.cuh is one block's work.

#include "latent_attention.cuh"

#define ENTRIES(T)                                                 \
    ATTENTION_ENTRIES(mla_decode, T, Plain<576>, PagedKeys)        \
    ATTENTION_ENTRY(mla_decode, T, Plain<576>, PagedKeys, 32, 4)   \
    ATTENTION_ENTRIES(mla_decode_e4m3, T, E4m3, PagedKeys)
FOR_HALF_TYPES(ENTRIES)
