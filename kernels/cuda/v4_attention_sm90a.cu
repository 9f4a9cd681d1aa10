// v4/attention on Hopper.
//
//   Bytes     As in v4_attention.cu.
//   FLOPs     2 * (512 + 512) per key for each of a block's 64 rows, used or not, and 3 per channel to dequantise it.
//   Limit     The tensor cores. With an FP8 KV cache, the one warpgroup that dequantises it.
//   Schedule  That of mla_sparse_sm90a.cu, over both lists.

#include "latent_attention_sm90a.cuh"

#define ENTRIES(T)                                                                \
    ATTENTION_ENTRY(v4_attention_sm90a, T, ListedKeys, CopyingLoader<Plain<512>>) \
    ATTENTION_ENTRY(v4_attention_sm90a_packed, T, ListedKeys, ConvertingLoader<T, PackedV4, ListedKeys>)
FOR_HALF_TYPES(ENTRIES)
