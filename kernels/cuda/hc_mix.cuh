// mHC's post step on one token's residual streams.
#pragma once

#include "common.cuh"

constexpr int STREAMS = 4;

// The same N channels of each of a token's streams.
template <class T, int N> struct StreamVectors {
    Packed<T, N> streams[STREAMS];

    DEVICE static StreamVectors load(const T* g_first, u32 hidden) {
        StreamVectors x;
#pragma unroll
        for (int stream = 0; stream < STREAMS; ++stream) x.streams[stream] = load_packed<N>(g_first + stream * hidden);
        return x;
    }
};

// A token's streams as they are in memory.
template <class T> struct StoredStreams {
    using Fetched = StreamVectors<T, 8>;

    const T* const& g_streams;
    const u64 token;
    const u32 hidden;

    DEVICE Fetched fetch(u32 channel) const {
        return Fetched::load(g_streams + token * STREAMS * hidden + channel, hidden);
    }
    DEVICE Fetched finish(const Fetched& fetched, u32, bool) const { return fetched; }
};

template <class T> struct MixParams {
    const T* streams;   // [tokens, 4, hidden]
    const T* update;    // [tokens, hidden]
    const float* post;  // [tokens, 4]
    const float* comb;  // [tokens, 4 (from), 4 (to)]
    T* out;             // [tokens, 4, hidden]
};

// Mixes N channels of one token at a time. The loads are a step of their own, so that they can run ahead.
template <class T, int N> struct Mixer {
    struct Fetched {
        StreamVectors<T, N> old;
        Packed<T, N> update;
    };

    const MixParams<T>& p;
    const u64 token;
    const u32 hidden;
    const Floats<STREAMS> post = load<STREAMS>(p.post + token * STREAMS);
    const Floats<STREAMS * STREAMS> comb = load<STREAMS * STREAMS>(p.comb + token * STREAMS * STREAMS);

    DEVICE Fetched fetch(u32 channel) const {
        return {StreamVectors<T, N>::load(p.streams + token * STREAMS * hidden + channel, hidden),
                load_packed<N>(p.update + token * hidden + channel)};
    }

    // Returns the new streams as rounded to T, and stores them if they exist.
    DEVICE StreamVectors<T, N> finish(const Fetched& fetched, u32 channel, bool exists) const {
        StreamVectors<T, N> mixed;
#pragma unroll
        for (int to = 0; to < STREAMS; ++to) {
            Floats<N> out = scaled(post[to], unpack(fetched.update));
#pragma unroll
            for (int from = 0; from < STREAMS; ++from) {
                add_scaled(out, comb[from * STREAMS + to], unpack(fetched.old.streams[from]));
            }
            mixed.streams[to] = pack<T>(out);
            if (exists) store_packed(p.out + (token * STREAMS + to) * hidden + channel, mixed.streams[to]);
        }
        return mixed;
    }
};
