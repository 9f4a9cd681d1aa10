// mla/decode on Hopper.
//
//   Bytes     As in mla_decode.cu.
//   FLOPs     2 * (576 + 512) per key for each of a block's 64 rows, used or not.
//   Limit     Memory up to 64 rows, and the tensor cores from 128 on. With an FP8 KV cache, its conversion.
//   Schedule  split_attention.cuh divides the keys among the blocks. latent_attention_sm90a.cuh is a block's work.

#include "latent_attention_sm90a.cuh"

#define ENTRIES(T)                                              \
    ATTENTION_ENTRY(mla_decode_sm90a, T, PagedKeys, PageLoader) \
    ATTENTION_ENTRY(mla_decode_sm90a_e4m3, T, PagedKeys, ConvertingLoader<T, E4m3, PagedKeys>)
FOR_HALF_TYPES(ENTRIES)
