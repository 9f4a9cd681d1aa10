// hc/late_pre and hc/late_post_pre: V4.1 reads the streams with coefficients that are known already, so one pass both
// sums and projects them. `hc_late_coefficients` finishes both operations from the projection alone.
//
//   Bytes     5 * hidden elements per token, or 10 * hidden with the post step.
//   FLOPs     Those of hc_pre.cu or hc_post_pre.cu, and 8 * hidden per token.
//   Limit     Memory.
//   Schedule  That of hc_project.cuh. A lane also stores the weighted sum of the channels that it multiplies.

#include "hc_project.cuh"

template <class T, class Source> struct CollapseParams {
    Source source;
    const float* earlier_pre;  // [tokens, 4]
    T* out;                    // [tokens, hidden]
};

template <class T, class Source> struct Params {
    CollapseParams<T, Source> collapse;
    ProjectParams project;
};

// The streams that `Streams` makes of `Source`, which it collapses on their way.
template <class T, class Source, class Streams> struct Collapsed {
    using Fetched = typename Streams::Fetched;

    const CollapseParams<T, Source>& p;
    const u64 token;
    const u32 hidden;
    const Streams streams{p.source, token, hidden};
    const Floats<STREAMS> pre = load<STREAMS>(p.earlier_pre + token * STREAMS);

    DEVICE Fetched fetch(u32 channel) const { return streams.fetch(channel); }
    DEVICE StreamVectors<T, 8> finish(const Fetched& fetched, u32 channel, bool exists) const {
        const StreamVectors<T, 8> x = streams.finish(fetched, channel, exists);
        Floats<8> out = {};
#pragma unroll
        for (int stream = 0; stream < STREAMS; ++stream) add_scaled(out, pre[stream], unpack(x.streams[stream]));
        if (exists) store(p.out + token * hidden + channel, out);
        return x;
    }
};

#define ENTRY(NAME, T, SOURCE, ...)                                                                  \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) NAME##_##T(const Params<T, SOURCE> p) { \
        project<T, MIXES, Collapsed<T, SOURCE, __VA_ARGS__>>(p.project, p.collapse);                 \
    }
#define ENTRIES(T) \
    ENTRY(hc_late_pre, T, const T*, StoredStreams<T>) ENTRY(hc_late_post_pre, T, MixParams<T>, Mixer<T, 8>)
FOR_ALL_TYPES(ENTRIES)
