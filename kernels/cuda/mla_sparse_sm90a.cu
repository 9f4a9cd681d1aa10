// mla/sparse on Hopper.
//
//   Bytes     As in mla_sparse.cu.
//   FLOPs     2 * (576 + 512) per key for each of a block's 64 rows, used or not, and 3 per channel to dequantise it.
//   Limit     The tensor cores. With an FP8 KV cache, the one warpgroup that dequantises it.
//   Schedule  That of mla_decode_sm90a.cu, with each token as a sequence.

#include "latent_attention_sm90a.cuh"

#define ENTRIES(T)                                                                               \
    ATTENTION_ENTRY(mla_sparse_sm90a, T, ListedKeys, CopyingLoader<Plain<576>>)                  \
    ATTENTION_ENTRY(mla_sparse_sm90a_e4m3, T, ListedKeys, ConvertingLoader<T, E4m3, ListedKeys>) \
    ATTENTION_ENTRY(mla_sparse_sm90a_packed, T, ListedKeys, ConvertingLoader<T, PackedV32, ListedKeys>)
FOR_HALF_TYPES(ENTRIES)
