// mla/decode: absorbed latent attention over a paged cache.
//
//   Bytes     1152 per key, or 576 in FP8; 2176 per row; and 4112 more per row for each piece of a shared sequence.
//   FLOPs     2 * (576 + 512) per row and key, which is 1.9 * rows per byte.
//   Limit     Memory up to about 64 rows. Beyond that the tensor cores, and just as tightly the shared-memory
//             reads that feed them: one 512-byte ldmatrix for two products.
//   Schedule  split_attention.cuh deals the keys to the blocks, and latent_attention.cuh has a block's work.

#include "latent_attention.cuh"

#define ENTRIES(T)                                                 \
    ATTENTION_ENTRIES(mla_decode, T, Plain<576>, PagedKeys)        \
    ATTENTION_ENTRY(mla_decode, T, Plain<576>, PagedKeys, 32, 4)   \
    ATTENTION_ENTRIES(mla_decode_e4m3, T, E4m3, PagedKeys)
FOR_HALF_TYPES(ENTRIES)
