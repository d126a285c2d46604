// One query a head. The heads of a group share one pass over their keys and values, and a row's keys are split
// between threads when there are too few rows and KV heads to go round.
#pragma once

constexpr Index KEY_TILE = 32;

// The attention of one head over one split, not yet divided by its total. Its sums follow it, in run order.
struct alignas(64) Partial {
    float top, total;
    float* sums() { return (float*)(this + 1); }
};

INLINE Index partial_floats(const Attend& op) { return sizeof(Partial) / sizeof(float) + round_up(op.head_dim, 32); }
INLINE Partial* partial_at(const Attend& op, float* base, Index i) { return (Partial*)(base + i * partial_floats(op)); }

Index count_splits(const Attend& op, int threads) {
    Index groups = op.batch * op.kv_heads, splits = 1;
    while (groups * splits % threads && groups * splits < 8 * threads) splits++;
    return splits;
}

Needs decode_needs(const Attend& op, int threads) {
    Index most_tasks = op.batch * op.kv_heads + 8 * threads;  // also if OpenMP grants fewer threads than these
    return {most_tasks * op.heads / op.kv_heads * partial_floats(op),
            op.heads / op.kv_heads * (partial_floats(op) + round_up(op.head_dim, RUN) + KEY_TILE)};
}

// Turns a tile's `count` products into weights, in place, and rescales what `partial` has summed so far.
INLINE void weigh_tile(const Attend& op, float* scores, Index count, Partial& partial) {
    Index padded = round_up(count, LANES);
    Scoring score(op);
    for (Index i = 0; i < padded; i += LANES) store(scores + i, score(load(scores + i)));
    for (Index i = count; i < padded; i++) scores[i] = -INFINITY;
    Vec tops = splat(partial.top), totals{};
    for (Index i = 0; i < padded; i += LANES) tops = larger(tops, load(scores + i));
    float top = max_lane(tops);
    for (Index i = 0; i < padded; i += LANES) {
        Vec weights = exp2(load(scores + i) - top);
        store(scores + i, weights);
        totals += weights;
    }
    if (top != partial.top) {
        float fade = exp2(splat(partial.top - top))[0];
        for (Index i = 0; i < round_up(op.head_dim, RUN); i += LANES)
            store(partial.sums() + i, load(partial.sums() + i) * fade);
        partial.total *= fade;
        partial.top = top;
    }
    partial.total += sum_lanes(totals);
}

// Up to KEY_TILE keys or values, taken in turn from four runs of places that lie `spacing` elements apart.
// Order doesn't matter to attention, and four streams keep more loads in flight than one does.
template <class T> struct Tile {
    const T* first;
    Index spacing, stride;
    const T* operator[](Index j) const { return first + (j & 3) * spacing + (j >> 2) * stride; }
};

// sums[h] += weights[h] . values, over RUNS runs from element `i` of each value, for `heads` <= HEADS heads.
template <class T, int RUNS, int HEADS = DOT_TOKENS>
INLINE void add_values(Tile<T> values, Index i, Index available, const float* weights, Index count, Index heads,
                       float* sums, Index sums_stride, Index ahead) {
    if constexpr (HEADS > 1)
        if (heads < HEADS)
            return add_values<T, RUNS, HEADS - 1>(values, i, available, weights, count, heads, sums, sums_stride,
                                                  ahead);
    Vec tile[HEADS][2 * RUNS];
    UNROLL for (int h = 0; h < HEADS; h++)
        UNROLL for (int v = 0; v < 2 * RUNS; v++) tile[h][v] = load(sums + h * sums_stride + i + v * LANES);
    for (Index j = 0; j < count; j++) {
        const T* value = values[j] + i;
        prefetch_to_l2((const char*)value + ahead, RUNS * RUN * sizeof(T));
        Vec factors[HEADS];
        UNROLL for (int h = 0; h < HEADS; h++) factors[h] = splat(weights[h * KEY_TILE + j]);
        UNROLL for (int v = 0; v < 2 * RUNS; v++) {
            Vec part = load_half(value + v / 2 * RUN, v % 2, available);
            UNROLL for (int h = 0; h < HEADS; h++) tile[h][v] += factors[h] * part;
        }
    }
    UNROLL for (int h = 0; h < HEADS; h++)
        UNROLL for (int v = 0; v < 2 * RUNS; v++) store(sums + h * sums_stride + i + v * LANES, tile[h][v]);
}

// While a tile's keys are multiplied its values are fetched, and while its values are summed, the next keys.
template <class T>
void decode_tile(const Attend& op, Tile<T> keys, Tile<T> values, Index count, const float* queries, float* scores,
                 float* partials) {
    Index group = op.heads / op.kv_heads, depth = round_up(op.head_dim, RUN), stride = partial_floats(op);
    Index to_values = (intptr_t)values.first - (intptr_t)keys.first;
    for (Index h = 0; h < group; h += DOT_TOKENS)
        for (Index j = 0; j < count; j += 4) {
            const T* rows[4];
            UNROLL for (int r = 0; r < 4; r++) rows[r] = keys[j] + min(r, count - 1) * keys.spacing;
            dot_tile(rows, queries + h * depth, group - h, op.head_dim, scores + h * KEY_TILE + j, KEY_TILE,
                     {to_values, RUN * sizeof(T)});
        }
    for (Index h = 0; h < group; h++) weigh_tile(op, scores + h * KEY_TILE, count, *partial_at(op, partials, h));
    Index to_next_keys = KEY_TILE / 4 * keys.stride * sizeof(T) - to_values;
    for (Index h = 0; h < group; h += DOT_TOKENS) {
        float *weights = scores + h * KEY_TILE, *sums = partial_at(op, partials, h)->sums();
        Index i = 0;
        for (; i + 2 * RUN <= op.head_dim; i += 2 * RUN)
            add_values<T, 2>(values, i, RUN, weights, count, group - h, sums, stride, to_next_keys);
        for (; i < op.head_dim; i += RUN)
            add_values<T, 1>(values, i, op.head_dim - i, weights, count, group - h, sums, stride, to_next_keys);
    }
}

template <class T>
void decode_split(const Attend& op, const Team& team, Index b, Index kv_head, Range places, float* result) {
    Index group = op.heads / op.kv_heads, depth = round_up(op.head_dim, RUN), bytes = group * partial_floats(op) * 4;
    float *partials = team.own, *queries = partials + group * partial_floats(op), *scores = queries + group * depth;
    memset(partials, 0, bytes);
    for (Index h = 0; h < group; h++) {
        to_runs(head<T>(op.query, b, 0, kv_head * group + h), queries + h * depth, op.head_dim);
        partial_at(op, partials, h)->top = UNSEEN;
    }
    Index slot = slot_of(op, b), quarter = (places.end - places.begin) / 4;
    Index key_stride = op.keys.token_stride, value_stride = op.values.token_stride;
    for (Index done = 0, count; done < places.end - places.begin; done += count) {
        bool is_tail = done == 4 * quarter;  // the last few keys, side by side
        Index first = places.begin + (is_tail ? done : done / 4), spacing = is_tail ? 1 : quarter;
        count = is_tail ? places.end - first : min(KEY_TILE, 4 * quarter - done);
        decode_tile<T>(op, {head<T>(op.keys, slot, first, kv_head), spacing * key_stride, key_stride},
                       {head<T>(op.values, slot, first, kv_head), spacing * value_stride, value_stride}, count,
                       queries, scores, partials);
    }
    memcpy(result, partials, bytes);
}

template <class T> void merge_splits(const Attend& op, const Team& team, float* first, Index splits, T* out) {
    Index group = op.heads / op.kv_heads, depth = round_up(op.head_dim, RUN);
    float top = UNSEEN, total = 0, *sums = team.own;
    for (Index s = 0; s < splits; s++) top = fmaxf(top, partial_at(op, first, s * group)->top);
    memset(sums, 0, depth * sizeof(float));
    for (Index s = 0; s < splits; s++) {
        Partial& partial = *partial_at(op, first, s * group);
        float weight = exp2(splat(partial.top - top))[0];
        total += weight * partial.total;
        for (Index i = 0; i < depth; i += LANES) store(sums + i, load(sums + i) + load(partial.sums() + i) * weight);
    }
    for (Index i = 0; i < op.head_dim; i += LANES) {
        Vec ordered;
        UNROLL for (int lane = 0; lane < LANES; lane++) ordered[lane] = sums[run_order<T>(i + lane)];
        store(out + i, total == 0 ? Vec{} : ordered / total, op.head_dim - i);
    }
}

template <class T> void decode(const Attend& op, const Team& team) {
    Index group = op.heads / op.kv_heads, splits = count_splits(op, team.size);
    for (Index task; (task = team.take_task()) < op.batch * op.kv_heads * splits;) {
        Index split = task % splits, kv_head = task / splits % op.kv_heads, b = task / splits / op.kv_heads;
        Range all = visible_places(op, op.ends[b] - 1);
        Index length = all.end - all.begin;
        Range places = {all.begin + length * split / splits, all.begin + length * (split + 1) / splits};
        decode_split<T>(op, team, b, kv_head, places, team.shared + task * group * partial_floats(op));
    }
    team.barrier();
    Range heads = team.share(op.batch * op.heads);
    for (Index h = heads.begin; h < heads.end; h++) {
        float* first = team.shared + (h / group * splits * group + h % group) * partial_floats(op);
        merge_splits(op, team, first, splits, (T*)op.out + h * op.head_dim);
    }
}
