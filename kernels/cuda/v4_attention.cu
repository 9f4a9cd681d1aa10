// v4/attention: one softmax over the sliding window's KV entries, compressed KV entries and an attention sink.
//
//   Bytes     An index and a KV entry per listed key: 4 + 584 in the FP8 cache. 2052 per head.
//   FLOPs     2 * (512 + 512) per head and key, and about 4 per channel to dequantise a key.
//   Limit     Memory up to about 32 heads, and then the tensor cores.
//   Schedule  That of mla/sparse. The two lists are concatenated, so one tile may read both KV caches. The sink enters
//             only the final normalisation, and so counts once however the keys are split.

#include "latent_attention.cuh"

#define ENTRIES(T)                                             \
    ATTENTION_ENTRIES(v4_attention, T, Plain<512>, ListedKeys) \
    ATTENTION_ENTRIES(v4_attention_packed, T, PackedV4, ListedKeys)
FOR_HALF_TYPES(ENTRIES)
