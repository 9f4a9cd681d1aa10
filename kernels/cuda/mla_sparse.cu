// mla/sparse: absorbed latent attention over the cache entries that an indexer listed.
//
//   Bytes     4 and an entry per listed key: 656 in V3.2's FP8 cache. Rows cost what they do in mla/decode.
//   FLOPs     2 * (576 + 512) per head and key, and about 4 per channel to expand a key.
//   Limit     Memory up to about 32 heads, and then the tensor cores.
//   Schedule  That of mla/decode, with each token as a sequence.

#include "latent_attention.cuh"

#define ENTRIES(T)                                          \
    ATTENTION_ENTRIES(mla_sparse, T, Plain<576>, ListedKeys) \
    ATTENTION_ENTRIES(mla_sparse_e4m3, T, E4m3, ListedKeys) \
    ATTENTION_ENTRIES(mla_sparse_packed, T, PackedV32, ListedKeys)
FOR_HALF_TYPES(ENTRIES)
