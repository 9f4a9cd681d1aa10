// The first launch of hc/pre, hc/post_pre and hc/head: the streams' products with the projection, and their squares.
//
// It is a split-K GEMM on tensor cores with the accuracy of float32. Each operand is written as a sum of bfloat16
// pieces: three for a float32 value, which is exact. A block takes 128 tokens and one split of the channels, 64
// channels of all four streams at a time. Its threads cut that chunk of the projection into pieces in shared memory,
// and stack them as the rows of A. Each warp takes 16 tokens, whose streams go from memory straight to B fragments.
#pragma once

#include "hc_sums.cuh"
#include "tensor_core.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_TOKENS = 16;
// The order of K is free. So a lane takes 8 consecutive channels, as its part of two k16 steps, and its quad takes 32.
constexpr int STEP_CHANNELS = 32;
constexpr int STEPS = 2;
constexpr int CHUNK_CHANNELS = STEPS * STEP_CHANNELS;
static_assert(WARPS == STEPS * STREAMS, "each warp cuts the weights of one step and one stream");

template <class T> constexpr int PIECES = 3;
template <> constexpr int PIECES<fp16> = 2;
template <> constexpr int PIECES<bf16> = 1;

// Eight values as sums of bfloat16 pieces. Each piece is at most 2^-8 of the one before it.
template <int COUNT> struct Pieces {
    Words<4> pieces[COUNT];

    template <class T> DEVICE static Pieces of(const Packed<T, 8>& values) {
        Pieces cut;
        Floats<8> rest = unpack(values);
#pragma unroll
        for (int i = 0; i < 4 * COUNT; ++i) {
            float &low = rest[i % 4 * 2], &high = rest[i % 4 * 2 + 1];
            const u32 pair = COUNT == 1 ? values.words[i] : pack_pair<bf16>(low, high);
            cut.pieces[i / 4].words[i % 4] = pair;
            low -= unpack_pair<bf16>(pair).x, high -= unpack_pair<bf16>(pair).y;
        }
        return cut;
    }
};

struct ProjectParams {
    const float* projection;  // [rows, 4 * hidden]
    float* sums;              // [tokens, splits, SUM_WIDTH]
    u32 tokens, hidden;
};

// `Source` gives one token's streams. `fetch(channel)` starts the loads, and `finish` turns them into StreamVectors.
template <class T, int ROWS, class Source> struct Projector {
    // The steps by which the loads run ahead, as far as the registers allow.
    static constexpr int AHEAD = sizeof(T) == 4 ? 0 : 128 / sizeof(typename Source::Fetched);
    // Those of the weights do too, unless the pieces of the streams need their registers.
    static constexpr bool WEIGHTS_RUN_AHEAD = AHEAD >= PIECES<T>;
    // Groups of 8 rows: those of the projection, and those of all its pieces, of which two make an A fragment.
    static constexpr int GROUPS = (ROWS + 7) / 8, PIECE_GROUPS = PIECES<fp32> * GROUPS, TILES = (PIECE_GROUPS + 1) / 2;
    using Weights = Words<4>[STEPS][STREAMS][TILES][2][WARP];
    static_assert(sizeof(Weights) <= MAX_STATIC_SHARED_BYTES, "the weights exceed static shared memory");

    const ProjectParams& p;
    Weights& s_weights;
    const u32 lane = lane_index(), warp = warp_index();
    const u32 first_token = (blockIdx.x * WARPS + warp) * WARP_TOKENS;
    // The lane loads this token and the one 8 after it.
    const u32 token = first_token + lane / 4;
    const u32 chunks = ceil_div(p.hidden, CHUNK_CHANNELS);
    const u32 end_channel = min(p.hidden, (blockIdx.y + 1) * chunks / gridDim.y * CHUNK_CHANNELS);

    Packed<fp32, 8> next_weights[GROUPS];
    Floats<2> dots[2][GROUPS] = {};
    float squares[2] = {};

    DEVICE u32 own_channel(u32 start, u32 step) const { return start + step * STEP_CHANNELS + lane % 4 * 8; }
    DEVICE bool exists(int half, u32 channel) const { return token + 8 * half < p.tokens && channel < end_channel; }

    DEVICE void fetch_weights(u32 chunk_start) {
        const u32 channel = own_channel(chunk_start, warp / STREAMS);
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const u32 row = 8 * group + lane / 4;
            const float* g_weights = p.projection + (row * STREAMS + warp % STREAMS) * p.hidden + channel;
            next_weights[group] = {};
            if (row < ROWS && channel < end_channel) next_weights[group] = load_packed<8>(g_weights);
        }
    }

    DEVICE void publish_weights() const {
        Words<4> stacked[2 * TILES] = {};
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const auto cut = Pieces<PIECES<fp32>>::of(next_weights[group]);
#pragma unroll
            for (int piece = 0; piece < PIECES<fp32>; ++piece) stacked[piece * GROUPS + group] = cut.pieces[piece];
        }
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            const u32 *top = stacked[i / 2 * 2].words + i % 2 * 2, *bottom = stacked[i / 2 * 2 + 1].words + i % 2 * 2;
            s_weights[warp / STREAMS][warp % STREAMS][i / 2][i % 2][lane] = {{top[0], bottom[0], top[1], bottom[1]}};
        }
    }

    // Tensor cores truncate their sums. So they add only 32 channels, from the smallest piece of the streams up.
    DEVICE void multiply(int step, u32 stream, const Packed<T, 8> (&x)[2]) {
        Pieces<PIECES<T>> cut[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Floats<8> values = unpack(x[half]);
            squares[half] += dot(values, values, 0.0f);
            cut[half] = Pieces<PIECES<T>>::of(x[half]);
        }
        Floats<2> sums[2][GROUPS];
#pragma unroll
        for (int tile = TILES - 1; tile >= 0; --tile) {
            const Words<4> fragments[2] = {s_weights[step][stream][tile][0][lane],
                                           s_weights[step][stream][tile][1][lane]};
            Floats<4> products[2] = {};
#pragma unroll
            for (int i = 0; i < 4 * PIECES<T>; ++i) {
                const int piece = PIECES<T> - 1 - i / 4, k = i / 2 % 2, half = i % 2;
                const u32 *a = fragments[k].words, *b = cut[half].pieces[piece].words + 2 * k;
                mma<bf16>(products[half], {{a[0], a[1], a[2], a[3]}}, b[0], b[1]);
            }
#pragma unroll
            for (int i = 7; i >= 0; --i) {
                const int half = i / 4, group = 2 * tile + i / 2 % 2;
                if (group >= PIECE_GROUPS) continue;
                float& sum = sums[half][group % GROUPS][i % 2];
                sum = group + GROUPS >= PIECE_GROUPS ? products[half][i % 4] : sum + products[half][i % 4];
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; ++i) add_scaled(dots[i % 2][i / 2], 1.0f, sums[i % 2][i / 2]);
    }

    // The streams rotate through the same registers. Unrolled, the loop makes ptxas spill.
    DEVICE void multiply_streams(int step, StreamVectors<T, 8> top, StreamVectors<T, 8> bottom) {
#pragma unroll 1
        for (u32 stream = 0; stream < STREAMS; ++stream) {
            multiply(step, stream, {top.streams[0], bottom.streams[0]});
#pragma unroll
            for (int i = 1; i < STREAMS; ++i) {
                top.streams[i - 1] = top.streams[i];
                bottom.streams[i - 1] = bottom.streams[i];
            }
        }
    }

    DEVICE void write_sums() const {
        const auto sums_of = [&](u64 own) { return p.sums + (own * gridDim.y + blockIdx.y) * SUM_WIDTH; };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float token_squares = warp_reduce_sum<4>(squares[half]);
            if (lane % 4 == 0 && token + 8 * half < p.tokens) sums_of(token + 8 * half)[SQUARES] = token_squares;
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; ++i) {
                const u32 column = first_token + 8 * half + lane % 4 * 2 + i % 2;
                if (column < p.tokens) sums_of(column)[i / 2 * 8 + lane / 4] = dots[half][i / 2][i % 2];
            }
        }
    }

    template <class Params> DEVICE void run(const Params& source) {
        const u32 first_channel = blockIdx.y * chunks / gridDim.y * CHUNK_CHANNELS;
        // The vote tells the compiler that this is uniform.
        const bool has_tokens = __any_sync(FULL_MASK, first_token < p.tokens);
        const Source tokens[2] = {{source, min(token, p.tokens - 1), p.hidden},
                                  {source, min(token + 8, p.tokens - 1), p.hidden}};
        typename Source::Fetched fetched[STEPS][2];
        const auto fetch = [&](u32 chunk_start, int step) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32 channel = own_channel(chunk_start, step);
                fetched[step % STEPS][half] = {};
                if (exists(half, channel)) fetched[step % STEPS][half] = tokens[half].fetch(channel);
            }
        };
        if (WEIGHTS_RUN_AHEAD) fetch_weights(first_channel);
#pragma unroll
        for (int step = 0; step < AHEAD; ++step) fetch(first_channel, step);
#pragma unroll 1
        for (u32 start = first_channel; start < end_channel; start += CHUNK_CHANNELS) {
            if (!WEIGHTS_RUN_AHEAD) fetch_weights(start);
            __syncthreads();
            publish_weights();
            if (WEIGHTS_RUN_AHEAD) fetch_weights(start + CHUNK_CHANNELS);
            __syncthreads();
            if (!has_tokens) continue;
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                const u32 channel = own_channel(start, step);
                if (AHEAD == 0) fetch(start, step);
                const StreamVectors<T, 8> top = tokens[0].finish(fetched[step][0], channel, exists(0, channel));
                const StreamVectors<T, 8> bottom = tokens[1].finish(fetched[step][1], channel, exists(1, channel));
                if (AHEAD > 0) fetch(start, step + AHEAD);
                multiply_streams(step, top, bottom);
            }
        }
        write_sums();
    }
};

template <class T, int ROWS, class Source, class Params>
DEVICE void project(const ProjectParams& p, const Params& source) {
    __shared__ typename Projector<T, ROWS, Source>::Weights s_weights;
    Projector<T, ROWS, Source>{p, s_weights}.run(source);
}
