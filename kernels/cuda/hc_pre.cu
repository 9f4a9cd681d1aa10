// hc/pre and hc/head: the products of the streams with the projection. hc_collapse.cu finishes both operations.
//
//   Bytes     4 * hidden elements per token. A block of 128 tokens reads its split of the projection from L2.
//   FLOPs     576 * hidden per token on tensor cores for bfloat16 streams, whose weights have three pieces.
//   Limit     Memory.
//   Schedule  See hc_project.cuh.

#include "hc_project.cuh"

template <class T> struct Params {
    const T* streams;  // [tokens, 4, hidden]
    ProjectParams project;
};

#define ENTRY(NAME, ROWS, T)                                                                  \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) NAME##_##T(const Params<T> p) { \
        project<T, ROWS, StoredStreams<T>>(p.project, p.streams);                             \
    }
#define ENTRIES(T) ENTRY(hc_pre, MIXES, T) ENTRY(hc_head, STREAMS, T)
FOR_ALL_TYPES(ENTRIES)
