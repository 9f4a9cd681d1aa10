// v4/attention: one softmax over a window's entries, compressed entries and a sink.
//
//   Bytes     4 and an entry per listed key: 584 in the FP8 cache. 2052 per head.
//   FLOPs     2 * (512 + 512) per head and key, and about 4 per channel to expand a key.
//   Limit     Memory up to about 32 heads, and then the tensor cores.
//   Schedule  That of mla/sparse. The two lists make one line of keys, so a tile may draw on both caches. The sink
//             joins only the last normalisation, and so counts once however the keys are split.

#include "latent_attention.cuh"

#define ENTRIES(T)                                             \
    ATTENTION_ENTRIES(v4_attention, T, Plain<512>, ListedKeys) \
    ATTENTION_ENTRIES(v4_attention_packed, T, PackedV4, ListedKeys)
FOR_HALF_TYPES(ENTRIES)
