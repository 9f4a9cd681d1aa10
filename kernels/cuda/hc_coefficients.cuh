// mHC's pre step on streams in shared memory: the pre, post and comb coefficients, and the sublayer's input.
#pragma once

#include "hc_read.cuh"

constexpr int ROWS = (2 + STREAMS) * STREAMS;
static_assert(STREAMS * STREAMS <= WARP, "Sinkhorn keeps one element of its matrix in each lane");

template <class T> struct PreParams {
    ReadParams<T> read;
    float* post;  // [tokens, 4]
    float* comb;  // [tokens, 4, 4]
};

// Lane 4i + j of each half warp holds element (i, j).
DEVICE float row_sum(float element) { return warp_reduce_sum<STREAMS>(element); }
DEVICE float column_sum(float element) { return warp_reduce_sum<STREAMS, STREAMS>(element); }

DEVICE float sinkhorn(float logit, u32 iterations, float epsilon) {
    float element = expf(logit - warp_reduce_max<STREAMS>(logit));
    element = element / row_sum(element) + epsilon;
    element /= column_sum(element) + epsilon;
#pragma unroll 1
    for (u32 iteration = 1; iteration < iterations; ++iteration) {
        element /= row_sum(element) + epsilon;
        element /= column_sum(element) + epsilon;
    }
    return element;
}

// Call this once the block's threads have written the streams to shared memory. It starts with a barrier.
template <class T> DEVICE void read_streams(const PreParams<T>& params, const StreamReader<T, ROWS>& reader) {
    const ReadParams<T>& p = params.read;
    const u32 lane = reader.lane;
    reader.project();

    float pre = 0.0f, comb_logit = 0.0f;
    if (reader.owns_token()) {
        const float factor = reader.norm_factor();
        // Rows 0 to 3 give pre, and rows 4 to 7 post.
        const u32 row = lane % (2 * STREAMS);
        const float gate = sigmoid(reader.logit(row, p.alpha[row / STREAMS], factor));
        pre = gate + p.hc_epsilon;
        if (lane / STREAMS == 1) params.post[reader.own_token() * STREAMS + lane % STREAMS] = 2.0f * gate;
        comb_logit = reader.logit(2 * STREAMS + lane % (STREAMS * STREAMS), p.alpha[2], factor);
    }
    reader.collapse(pre);

    // Sinkhorn comes last, because it is a long chain of divisions that no other warp needs to wait for.
    if (reader.owns_token()) {
        const float comb = sinkhorn(comb_logit, p.iterations, p.hc_epsilon);
        if (lane < STREAMS * STREAMS) params.comb[reader.own_token() * STREAMS * STREAMS + lane] = comb;
    }
}
