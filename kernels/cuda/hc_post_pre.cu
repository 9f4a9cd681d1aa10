// hc/post_pre: one sublayer's post step, and the products of the new streams with the next one's projection.
// hc_collapse.cu finishes the operation.
//
//   Bytes     9 * hidden elements per token, where hc/post and hc/pre's first launch move 13 * hidden.
//   FLOPs     44 * hidden per token, and those of hc_pre.cu.
//   Limit     Memory.
//   Schedule  That of hc_project.cuh. A lane mixes its channels as hc/post does, stores them, and multiplies them.

#include "hc_project.cuh"

template <class T> struct Params {
    MixParams<T> mix;
    ProjectParams project;
};

#define ENTRY(T)                                                                                  \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) hc_post_pre_##T(const Params<T> p) { \
        project<T, MIXES, Mixer<T, 8>>(p.project, p.mix);                                         \
    }
FOR_ALL_TYPES(ENTRY)
