// A few tokens a row. The queries of a KV head share one pass over its keys and values, whose tiles are dealt out
// to several splits when there are too few KV heads for the threads.
//
// Tiles and splits lie at fixed places, and a key that a query can't see adds exactly 0. So a query's result is the
// same to the last bit, whichever tokens and rows come with it. Checking guessed tokens depends on that.
#pragma once

constexpr int KEY_TILE = 8 * LANES, TILE_QUERIES = DOT_TOKENS * 2 / 3;

// The attention of one query over one split, not yet divided by its total. Its sums follow it, in run order.
struct alignas(64) Partial {
    Vec totals;  // still to be added up
    float top;
    Range seen;
    float* sums() { return (float*)(this + 1); }
};

INLINE Index partial_floats(const Attend& op) { return sizeof(Partial) / sizeof(float) + round_up(op.head_dim, 32); }
INLINE Partial* partial_at(const Attend& op, float* base, Index i) { return (Partial*)(base + i * partial_floats(op)); }

Index count_splits(const Attend& op, int threads) {
    Index splits = 1;
    while (op.kv_heads * splits % threads && op.kv_heads * splits < 8 * threads) splits++;
    return splits;
}

Needs decode_needs(const Attend& op, int threads) {
    Index splits = 1;
    for (; threads > 1; threads--) splits = max(splits, count_splits(op, threads));  // OpenMP may grant fewer
    return {op.batch * op.kv_heads * splits * count_queries(op) * partial_floats(op),
            count_queries(op) * (partial_floats(op) + round_up(op.head_dim, RUN))};
}

// The keys or values of KEY_TILE places. Only those in `used` may be read.
template <class T> struct Tile {
    const T* data;
    Index stride;
    Range used;  // counted from the first

    INLINE const T* operator[](Index j) const { return data + j * stride; }
    INLINE Fetch fetch(Index step) const { return {(const char*)data, Index(KEY_TILE / 4 * stride * sizeof(T)), step}; }
};

// Turns a query's products with a tile's keys into weights, in place, and rescales what `partial` has summed so far.
NOINLINE void weigh_tile(const Attend& op, Scoring score, float* products, Index start, Partial& partial) {
    Vec scores[KEY_TILE / LANES], tops = splat(partial.top);
    Bits place;  // counted from the first that is seen. Earlier ones wrap around
    UNROLL for (int lane = 0; lane < LANES; lane++) place[lane] = lane;
    place += uint32_t(start - partial.seen.begin);
    UNROLL for (int v = 0; v < KEY_TILE / LANES; v++, place += LANES) {
        Vec scored = score(load(products + v * LANES));
        scores[v] = place < uint32_t(partial.seen.end - partial.seen.begin) ? scored : splat(-INFINITY);
        tops = larger(tops, scores[v]);
    }
    if (float top = largest_lane(tops)[0]; top != partial.top) {
        Vec fade = exp2(splat(partial.top - top));
        for (Index i = 0; i < round_up(op.head_dim, RUN); i += LANES)
            store(partial.sums() + i, load(partial.sums() + i) * fade);
        partial.totals *= fade;
        partial.top = top;
        forget_loads();
    }
    Vec totals = partial.totals, top = splat(partial.top);
    UNROLL for (int v = 0; v < KEY_TILE / LANES; v++) {
        Vec weights = exp2(scores[v] - top);
        store(products + v * LANES, weights);
        totals += weights;
    }
    partial.totals = totals;
}

// products[q] = queries[q] . keys
template <int QUERIES, class T>
NOINLINE void multiply_keys(Tile<T> keys, Index head_dim, const float* queries, float* products, Fetch& fetch) {
    Fetch ahead = fetch;  // in registers
    auto [begin, end] = keys.used;
    for (Index j = begin & -4; j < end; j += 4) {
        const T* rows[4];
        UNROLL for (int r = 0; r < 4; r++) rows[r] = keys[j + r];
        if (__builtin_expect(j < begin || j + 4 > end, 0))
            UNROLL for (int r = 0; r < 4; r++) rows[r] = keys[max(begin, min(j + r, end - 1))];
        Vec sums[QUERIES][4] = {};
        const float* x = queries;
        Index left = head_dim;
        for (; left >= RUN; left -= RUN) ahead.advance<RUN * sizeof(T)>(), dot_run(sums, rows, x);
        if (__builtin_expect(left, 0)) dot_run(sums, rows, x, left);
        UNROLL for (int q = 0; q < QUERIES; q++) write(products + q * KEY_TILE + j, sum_each(sums[q]));
    }
    fetch.next = ahead.next;
}

// sums[q] += weights[q] . values, over RUNS runs from element `i` of each value.
template <int QUERIES, int RUNS, class T>
INLINE void add_values(Tile<T> values, Index i, Index available, const float* weights, float* sums, Index sums_stride,
                       Fetch& fetch) {
    Vec tile[QUERIES][2 * RUNS];
    UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < 2 * RUNS; v++) tile[q][v] = load(sums + q * sums_stride + i + v * LANES);
    for (Index j = values.used.begin; j < values.used.end; j++) {
        if (j % (4 / RUNS) == 0) fetch.advance<RUN * sizeof(T)>();
        Vec factors[QUERIES];
        UNROLL for (int q = 0; q < QUERIES; q++) factors[q] = splat(weights[q * KEY_TILE + j]);
        UNROLL for (int v = 0; v < 2 * RUNS; v++) {
            Vec part = load_half(values[j] + i + v / 2 * RUN, v % 2, available);
            UNROLL for (int q = 0; q < QUERIES; q++) accumulate<float>(tile[q][v], factors[q], part);
        }
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < 2 * RUNS; v++) store(sums + q * sums_stride + i + v * LANES, tile[q][v]);
}

template <int QUERIES, class T>
NOINLINE void sum_values(const Attend& op, Tile<T> values, const float* weights, float* sums, Fetch& fetch) {
    Fetch ahead = fetch;
    Index i = 0, stride = partial_floats(op);
    for (; i + 2 * RUN <= op.head_dim; i += 2 * RUN)
        add_values<QUERIES, 2>(values, i, RUN, weights, sums, stride, ahead);
    for (; i < op.head_dim; i += RUN) add_values<QUERIES, 1>(values, i, op.head_dim - i, weights, sums, stride, ahead);
    fetch.next = ahead.next;
}

// Every `splits`th tile of a row's KV head. Each is fetched while the one before it is at work.
template <class T>
void decode_split(const Attend& op, const Team& team, Index b, Index kv_head, int split, int splits, float* result) {
    Index group = op.heads / op.kv_heads, depth = round_up(op.head_dim, RUN), offset = op.ends[b] - op.tokens;
    Index floats = count_queries(op) * partial_floats(op);
    float *partials = team.own, *queries = partials + floats;
    memset(partials, 0, floats * sizeof(float));
    Tiling<TILE_QUERIES> tiles{count_queries(op)};
    for (Index tile = 0; tile < tiles.count; tile++)
        for (Index first = tiles.begin(tile), q = first; q < first + tiles.length(tile); q++) {
            const T* query = head<T>(op.query, b, q / group, kv_head * group + q % group);
            to_runs(query, queries + first * depth, op.head_dim, q - first, tiles.length(tile));
            *partial_at(op, partials, q) = {Vec{}, UNSEEN, visible_places(op, offset + q / group)};
        }

    Range places = {visible_places(op, offset).begin, op.ends[b]};
    auto tile_at = [&](const Heads& cache, Index start) {
        Range used = {max(0, places.begin - start), min(KEY_TILE, places.end - start)};
        return Tile<T>{head<T>(cache, slot_of(op, b), start, kv_head), cache.token_stride, used};
    };
    Scoring score(op);
    alignas(64) float weights[TILE_QUERIES * KEY_TILE] = {};
    Index jump = splits * KEY_TILE, step = ceil_div(RUN * sizeof(T), tiles.count);
    Index start = places.begin / jump * jump + split * KEY_TILE;
    for (start += start + KEY_TILE <= places.begin ? jump : 0; start < places.end; start += jump) {
        Tile<T> keys = tile_at(op.keys, start), values = tile_at(op.values, start);
        Index next = start + jump < places.end ? start + jump : start;
        Fetch next_keys = tile_at(op.keys, next).fetch(step), next_values = tile_at(op.values, next).fetch(step);
        for (Index tile = 0; tile < tiles.count; tile++)
            with_constant<TILE_QUERIES>(tiles.length(tile), [&](auto count) {
                Index first = tiles.begin(tile);
                multiply_keys<count()>(keys, op.head_dim, queries + first * depth, weights, next_keys);
                for (int q = 0; q < count; q++)
                    weigh_tile(op, score, weights + q * KEY_TILE, start, *partial_at(op, partials, first + q));
                sum_values<count()>(op, values, weights, partial_at(op, partials, first)->sums(), next_values);
            });
    }
    memcpy(result, partials, floats * sizeof(float));
}

template <class T> void merge_splits(const Attend& op, const Team& team, float* first, Index splits, T* out) {
    Index queries = count_queries(op), depth = round_up(op.head_dim, RUN);
    float top = UNSEEN, total = 0, *sums = team.own;
    for (Index s = 0; s < splits; s++) top = fmaxf(top, partial_at(op, first, s * queries)->top);
    memset(sums, 0, depth * sizeof(float));
    for (Index s = 0; s < splits; s++) {
        Partial& partial = *partial_at(op, first, s * queries);
        float weight = exp2(splat(partial.top - top))[0];
        total += weight * sum_lanes(partial.totals);
        for (Index i = 0; i < depth; i += LANES) store(sums + i, load(sums + i) + load(partial.sums() + i) * weight);
    }
    for (Index i = 0; i < op.head_dim; i += LANES) {
        Vec ordered;
        UNROLL for (int lane = 0; lane < LANES; lane++) ordered[lane] = sums[run_order<T>(i + lane)];
        store(out + i, total == 0 ? Vec{} : ordered / total, op.head_dim - i);
    }
}

template <class T> void decode(const Attend& op, const Team& team) {
    Index group = op.heads / op.kv_heads, queries = count_queries(op), splits = count_splits(op, team.size);
    for (Index task; (task = team.take_task()) < op.batch * op.kv_heads * splits;) {
        Index split = task % splits, kv_head = task / splits % op.kv_heads, b = task / splits / op.kv_heads;
        decode_split<T>(op, team, b, kv_head, split, splits, team.shared + task * queries * partial_floats(op));
    }
    team.barrier();
    Range heads = team.share(op.batch * op.tokens * op.heads);
    for (Index i = heads.begin; i < heads.end; i++) {
        Index h = i % op.heads, token = i / op.heads % op.tokens, b = i / op.heads / op.tokens;
        Index partial = (b * op.kv_heads + h / group) * splits * queries + token * group + h % group;
        merge_splits(op, team, team.shared + partial * partial_floats(op), splits, (T*)op.out + i * op.head_dim);
    }
}
