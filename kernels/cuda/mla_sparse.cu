// mla/sparse: absorbed MLA over the KV entries that the indexer selected.
//
//   Bytes     An index and a KV entry per selected key: 4 + 656 in V3.2's FP8 cache. Rows cost as in mla/decode.
//   FLOPs     2 * (576 + 512) per head and key, and about 4 per channel to dequantise a key.
//   Limit     Memory up to about 32 heads, and then the tensor cores.
//   Schedule  That of mla/decode, with each token as a sequence.

#include "latent_attention.cuh"

#define ENTRIES(T)                                           \
    ATTENTION_ENTRIES(mla_sparse, T, Plain<576>, ListedKeys) \
    ATTENTION_ENTRIES(mla_sparse_e4m3, T, E4m3, ListedKeys)  \
    ATTENTION_ENTRIES(mla_sparse_packed, T, PackedV32, ListedKeys)
FOR_HALF_TYPES(ENTRIES)
