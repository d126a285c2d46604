// Flash attention: keys are visited a tile at a time under a running softmax, so no score matrix is ever held.
// Only places that some query can see are read. Scores are kept in base 2.
#pragma once

constexpr float UNSEEN = -1e30f;  // the running maximum before any key: finite, so that differences are too

// From the products of queries and keys to scores.
struct Scoring {
    float scale, cap;

    explicit Scoring(const Attend& op) : scale(op.scale * (op.softcap ? 1 / op.softcap : LOG2_E)), cap(op.softcap) {}

    INLINE Vec operator()(Vec products) const {
        return cap ? tanh(products * scale) * (cap * LOG2_E) : products * scale;
    }
};

INLINE Range visible_places(const Attend& op, Index position) {
    return {op.window ? max(0, position + 1 - op.window) : 0, max(0, position + 1)};
}

// The queries that share a KV head. They are counted token by token, and within a token head by head.
INLINE Index count_queries(const Attend& op) { return op.tokens * (op.heads / op.kv_heads); }

#include "attention_decode.h"
#include "attention_prefill.h"

INLINE bool has_few_tokens(const Attend& op) { return op.tokens <= 16; }

Needs needs(const Attend& op, int threads) {
    return has_few_tokens(op) ? decode_needs(op, threads) : prefill_needs(op);
}

bool in_bounds(const Attend& op) {
    for (Index b = 0; b < op.batch; b++)
        if (!is_in_cache(op, b)) return false;
    return true;
}

template <class T> void attend(const Attend& op, const Team& team) {
    has_few_tokens(op) ? decode<T>(op, team) : prefill<T>(op, team);
}
