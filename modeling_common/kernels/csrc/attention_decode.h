// One query a head. The heads of a group share one pass over their keys and values, and a row's keys are split
// between threads when there are too few rows and KV heads to go round.
#pragma once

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
    Index most_splits = threads;  // OpenMP may grant fewer threads than were asked for, which splits differently
    return {op.batch * op.heads * most_splits * partial_floats(op),
            op.heads / op.kv_heads * (round_up(op.head_dim, RUN) + KEY_TILE)};
}

// Turns a tile's `count` products into weights, in place, and rescales what `partial` has summed so far.
INLINE void weigh_tile(const Attend& op, float* scores, Index count, Partial& partial) {
    Index padded = round_up(count, LANES);
    if (op.softcap)
        for (Index i = 0; i < padded; i += LANES) store(scores + i, capped(load(scores + i), op.softcap));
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

// sums[h] += weights[h] . values, over RUNS runs of each value, for `heads` <= HEADS heads.
template <class T, int RUNS, int HEADS = DOT_TOKENS>
INLINE void add_values(const T* values, Index value_stride, Index available, const float* weights, Index count,
                       Index heads, float* sums, Index sums_stride, const T* ahead) {
    if constexpr (HEADS > 1)
        if (heads < HEADS)
            return add_values<T, RUNS, HEADS - 1>(values, value_stride, available, weights, count, heads, sums,
                                                  sums_stride, ahead);
    Vec tile[HEADS][2 * RUNS];
    UNROLL for (int h = 0; h < HEADS; h++)
        UNROLL for (int v = 0; v < 2 * RUNS; v++) tile[h][v] = load(sums + h * sums_stride + v * LANES);
    for (Index j = 0; j < count; j++, values += value_stride, ahead += RUNS * RUN) {
        UNROLL for (unsigned line = 0; line < RUNS * RUN * sizeof(T); line += 64)
            __builtin_prefetch((const char*)ahead + line);
        Vec factors[HEADS];
        UNROLL for (int h = 0; h < HEADS; h++) factors[h] = splat(weights[h * KEY_TILE + j]);
        UNROLL for (int v = 0; v < 2 * RUNS; v++) {
            Vec value = load_half<(HEADS > 2)>(values + v / 2 * RUN, v % 2, available);
            UNROLL for (int h = 0; h < HEADS; h++) tile[h][v] += factors[h] * value;
            if (HEADS > 2) asm volatile("" ::: "memory");  // as in dot_run
        }
    }
    UNROLL for (int h = 0; h < HEADS; h++)
        UNROLL for (int v = 0; v < 2 * RUNS; v++) store(sums + h * sums_stride + v * LANES, tile[h][v]);
}

// While a tile's keys are multiplied its values are fetched, and while its values are summed, the next keys.
template <class T>
void decode_split(const Attend& op, const Team& team, Index b, Index kv_head, Range slots, float* partials) {
    Index group = op.heads / op.kv_heads, depth = round_up(op.head_dim, RUN), stride = partial_floats(op);
    float *queries = team.own, *scores = queries + group * depth;  // (group, depth), (group, KEY_TILE)
    memset(partials, 0, group * stride * sizeof(float));
    for (Index h = 0; h < group; h++) {
        to_runs(head<T>(op.query, b, 0, kv_head * group + h), queries + h * depth, op.head_dim, query_scale(op));
        partial_at(op, partials, h)->top = UNSEEN;
    }
    Index key_stride = op.keys.token_stride, value_stride = op.values.token_stride;
    for (Index start = slots.begin; start < slots.end; start += KEY_TILE) {
        Index count = min(KEY_TILE, slots.end - start);
        const T *keys = head<T>(op.keys, b, start, kv_head), *values = head<T>(op.values, b, start, kv_head);
        Lookahead ahead{(intptr_t)values - (intptr_t)keys, RUN * sizeof(T)};
        for (Index h = 0; h < group; h += DOT_TOKENS)
            for (Index j = 0; j < count; j += 4) {
                const T* rows[4];
                UNROLL for (int r = 0; r < 4; r++) rows[r] = keys + min(j + r, count - 1) * key_stride;
                dot_tile(rows, queries + h * depth, group - h, op.head_dim, scores + h * KEY_TILE + j, KEY_TILE, ahead);
            }
        for (Index h = 0; h < group; h++) weigh_tile(op, scores + h * KEY_TILE, count, *partial_at(op, partials, h));
        for (Index h = 0; h < group; h += DOT_TOKENS) {
            const float* weights = scores + h * KEY_TILE;
            const T* next_keys = keys + KEY_TILE * key_stride;
            float* sums = partial_at(op, partials, h)->sums();
            Index i = 0;
            for (; i + 2 * RUN <= op.head_dim; i += 2 * RUN)
                add_values<T, 2>(values + i, value_stride, RUN, weights, count, group - h, sums + i, stride,
                                 next_keys + i * KEY_TILE);
            for (; i < op.head_dim; i += RUN)
                add_values<T, 1>(values + i, value_stride, op.head_dim - i, weights, count, group - h, sums + i, stride,
                                 next_keys + i * KEY_TILE);
        }
    }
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
        Range all = visible_slots(op, op.ends[b] - 1);
        Index length = all.end - all.begin;
        Range slots = {all.begin + length * split / splits, all.begin + length * (split + 1) / splits};
        decode_split<T>(op, team, b, kv_head, slots, team.shared + task * group * partial_floats(op));
    }
    team.barrier();
    Range heads = team.share(op.batch * op.heads);
    for (Index h = heads.begin; h < heads.end; h++) {
        float* first = team.shared + (h / group * splits * group + h % group) * partial_floats(op);
        merge_splits(op, team, first, splits, (T*)op.out + h * op.head_dim);
    }
}
