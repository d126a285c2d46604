// out = x . weight^T + bias, with a quantised weight and x rounded to 8 bits. Compiled once for each instruction set.
#pragma once

namespace {

#include "simd.h"
#include "tiling.h"
#include "views.h"

#include "integers.h"

#include "blocks.h"
#include "rounding.h"

#include "quantized_tiles.h"

constexpr int GROUP_VECTORS = GROUP_ROWS / LANES;
constexpr int TILE_GROUPS = LANES == 16 ? 2 : 1, TILE_VECTORS = TILE_GROUPS * GROUP_VECTORS;
constexpr int TILE_TOKENS = LANES == 4 ? 3 : 4;
constexpr int IN_PLACE_TOKENS = GROUP_VECTORS == 1 ? TILE_TOKENS : 1;  // as many as there are registers for
constexpr Index BLOCK_TOKENS = 64;  // rounded together. They stay in the second-level cache while the weight goes by
constexpr Index STREAMS = 2, FETCH_DISTANCE = 2304;  // in bytes

Needs needs(const QuantizedLinear& op) {
    return {min(op.tokens, BLOCK_TOKENS) * ceil_div(op.inputs, CHUNK) * Index(sizeof(Rounded) / sizeof(float)), 0};
}

// Some of a launch's tokens.
struct Product {
    const QuantizedLinear& op;
    Dtype dtype;
    Index first_token, tokens;
    Rounded* x;  // (chunks, tokens)

    Index groups() const { return ceil_div(op.outputs, GROUP_ROWS); }
    Index chunks() const { return ceil_div(op.inputs, CHUNK); }
    Index columns(Index chunk) const { return min(CHUNK, op.inputs - chunk * CHUNK); }

    template <class F> const uint8_t* blocks(Index group) const {
        return (const uint8_t*)op.weight + group * (op.inputs / F::SIZE) * F::BYTES * GROUP_ROWS;
    }

    template <class T> void load_chunk_as(Index token, Index chunk, float* to) const {
        const T* from = row<T>(op.x, first_token + token) + chunk * CHUNK;
        Index count = columns(chunk);
        NO_UNROLL for (Index i = 0; i < count; i += LANES) store(to + i, load(from + i));
    }

    NOINLINE void load_chunk(Index token, Index chunk, float* to) const {
        if (dtype == FLOAT32) load_chunk_as<float>(token, chunk, to);
        if (dtype == BFLOAT16) load_chunk_as<BFloat16>(token, chunk, to);
        if (dtype == FLOAT16) load_chunk_as<Float16>(token, chunk, to);
    }

    template <class T> void store_group_as(Index group, const Vec* sums, Index stride) const {
        for (Index v = 0, n = group * GROUP_ROWS; v < GROUP_VECTORS && n < op.outputs; v++, n += LANES) {
            Vec bias = op.bias ? load((T*)op.bias + n, op.outputs - n) : Vec{};
            for (Index t = 0; t < tokens; t++)
                store((T*)op.out + (first_token + t) * op.outputs + n, sums[t * stride + v] + bias, op.outputs - n);
        }
    }

    NOINLINE void store_group(Index group, const Vec* sums, Index stride) const {
        if (dtype == FLOAT32) store_group_as<float>(group, sums, stride);
        if (dtype == BFLOAT16) store_group_as<BFloat16>(group, sums, stride);
        if (dtype == FLOAT16) store_group_as<Float16>(group, sums, stride);
    }
};

// Asks for the weight ahead of its use, `step` bytes of each stream at a time.
template <int COUNT> struct Fetcher {
    const uint8_t* next[COUNT];
    Index step;

    INLINE void operator()() {
        UNROLL for (int s = 0; s < COUNT; s++) {
            __builtin_prefetch(next[s]);
            for (Index i = 64; i < step; i += 64) __builtin_prefetch(next[s] + i);
            next[s] += step;
        }
    }
};

// Few tokens, which are bound by memory. Far-apart streams keep more loads in flight than one does.
template <class F, int TOKENS> NOINLINE void multiply_in_place(const Product& product, Range groups) {
    Index length = ceil_div(groups.end - groups.begin, STREAMS);
    for (Index first = groups.begin; first < groups.begin + length; first++) {
        Vec sums[STREAMS][TOKENS][GROUP_VECTORS] = {};
        for (Index chunk = 0; chunk < product.chunks(); chunk++)
            for (Index s = 0, group = first; s < STREAMS && group < groups.end; s++, group += length) {
                const uint8_t* blocks = product.blocks<F>(group) + chunk * F::CHUNK_BYTES;
                F rows[GROUP_VECTORS];
                UNROLL for (int v = 0; v < GROUP_VECTORS; v++) rows[v].chunk = blocks, rows[v].first_row = v * LANES;
                Fetcher<1> fetcher{{blocks + FETCH_DISTANCE}, F::CHUNK_BYTES / (CHUNK / F::RUN_SIZE)};
                int runs = product.columns(chunk) / F::RUN_SIZE;
                add_chunk<F, TOKENS>(sums[s], rows, product.x + chunk * TOKENS, runs, fetcher);
            }
        for (Index s = 0, group = first; s < STREAMS && group < groups.end; s++, group += length)
            product.store_group(group, sums[s][0], GROUP_VECTORS);
    }
}

// More tokens. Each chunk is unpacked once, for all of them.
template <class F> void multiply_tokens(const Product& product, Range groups) {
    Index length = ceil_div(groups.end - groups.begin, TILE_GROUPS), tokens = product.tokens;
    Tiling<TILE_TOKENS> tiles{tokens};
    Index step = ceil_div(F::CHUNK_BYTES, tiles.count * (CHUNK / F::RUN_SIZE));
    Unpacked<F> rows[TILE_VECTORS];
    Vec sums[BLOCK_TOKENS][TILE_VECTORS];
    for (Index first = groups.begin; first < groups.begin + length; first++) {
        memset(sums, 0, tokens * sizeof sums[0]);
        for (Index chunk = 0; chunk < product.chunks(); chunk++) {
            int runs = product.columns(chunk) / F::RUN_SIZE;
            Fetcher<TILE_GROUPS> fetcher{{}, step};
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                F blocks;
                Index group = min(first + v / GROUP_VECTORS * length, groups.end - 1);
                blocks.chunk = product.blocks<F>(group) + chunk * F::CHUNK_BYTES;
                blocks.first_row = v % GROUP_VECTORS * LANES;
                Unpacked<F>::unpack(blocks, runs, rows[v]);
                fetcher.next[v / GROUP_VECTORS] = blocks.chunk + F::CHUNK_BYTES;
            }
            const Rounded* x = product.x + chunk * tokens;
            for (Index tile = 0; tile < tiles.count; tile++)
                with_constant<TILE_TOKENS, 2>(tiles.length(tile), [&](auto count) {
                    add_chunk<F, count()>(sums + tiles.begin(tile), rows, x + tiles.begin(tile), runs, fetcher);
                });
        }
        for (Index s = 0, group = first; s < TILE_GROUPS && group < groups.end; s++, group += length)
            product.store_group(group, sums[0] + s * GROUP_VECTORS, TILE_VECTORS);
    }
}

template <class F> void multiply(const QuantizedLinear& op, Dtype dtype, const Team& team) {
    Index block = round_up(ceil_div(op.tokens, ceil_div(op.tokens, BLOCK_TOKENS)), TILE_TOKENS);
    for (Index first = 0; first < op.tokens; first += block) {
        Product product{op, dtype, first, min(block, op.tokens - first), (Rounded*)team.shared};
        if (first) team.barrier();
        Range share = team.share(product.chunks() * product.tokens);
        for (Index i = share.begin; i < share.end; i++) {
            float floats[CHUNK];
            product.load_chunk(i % product.tokens, i / product.tokens, floats);
            round_chunk<F>(floats, product.columns(i / product.tokens), product.x[i]);
        }
        team.barrier();
        // Parts are whole pairs of groups, which fill the streams and the tiles.
        Index count = ceil_div(product.groups(), 2);
        for (Range pairs = team.first_part(count); !pairs.is_empty(); pairs = team.next_part(count)) {
            Range groups{2 * pairs.begin, min(2 * pairs.end, product.groups())};
            if (product.tokens > IN_PLACE_TOKENS) multiply_tokens<F>(product, groups);
            else
                with_constant<IN_PLACE_TOKENS>(product.tokens, [&](auto tokens) {
                    multiply_in_place<F, tokens()>(product, groups);
                });
        }
    }
}

void run(const QuantizedLinear& op, Dtype dtype, const Team& team) {
    switch (op.format) {
        case Q8_0: return multiply<Q8_0Blocks>(op, dtype, team);
        case Q4_0: return multiply<Q4_0Blocks>(op, dtype, team);
        case Q5_0: return multiply<Q5_0Blocks>(op, dtype, team);
        case Q4_K: return multiply<Q4_KBlocks>(op, dtype, team);
        case Q5_K: return multiply<Q5_KBlocks>(op, dtype, team);
        case Q6_K: return multiply<Q6_KBlocks>(op, dtype, team);
    }
}

}  // namespace

const QuantizedKernel FA_QUANTIZED = {needs, run};
