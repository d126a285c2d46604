// Many queries. Each lane of a panel is one head of one token, so the softmax never looks across lanes, and a
// block of panels shares the work of widening each tile of keys and values.
#pragma once

constexpr Index BLOCK_QUERIES = 384, BLOCK_KEYS = 128;

struct PanelState {
    alignas(64) float tops[PANEL], totals[PANEL], positions[PANEL];
    Index lanes;
    Range places;         // seen by any lane
    Range common_places;  // seen by every lane
};

Needs prefill_needs(const Attend& op) {
    return {0, 2 * (BLOCK_QUERIES + BLOCK_KEYS) * round_up(op.head_dim, RUN) + BLOCK_KEYS * PANEL};
}

INLINE void scale_column(float* column, Index count, Vec factor) {
    _Pragma("GCC unroll 4") for (Index i = 0; i < count; i++)
        store(column + i * PANEL, load(column + i * PANEL) * factor);
}

// Turns (count, PANEL) products into weights, in place, and rescales the panel's (head_dim, PANEL) sums.
// `first_place` and the panel's positions count from the block's first place, which keeps them exact as floats.
INLINE void weigh_panel(const Attend& op, PanelState& panel, float* scores, Index first_place, Index count, bool masked,
                        float* sums) {
    float window = op.window ? op.window : INFINITY;
    Scoring score(op);
    for (Index lane = 0; lane < panel.lanes; lane += LANES) {
        float* column = scores + lane;
        Vec old_top = load(panel.tops + lane), top = old_top, total{};
        Index j = 0;
        if (!masked && !op.softcap)  // the usual tile. One comparison in four waits for the one before it
            for (; j + 4 <= count; j += 4) {
                Vec four[4];
                UNROLL for (int k = 0; k < 4; k++) four[k] = load(column + (j + k) * PANEL) * score.scale;
                UNROLL for (int k = 0; k < 4; k++) store(column + (j + k) * PANEL, four[k]);
                top = larger(top, larger(larger(four[0], four[1]), larger(four[2], four[3])));
            }
        for (; j < count; j++) {
            Vec scored = score(load(column + j * PANEL));
            if (masked) {
                Vec age = load(panel.positions + lane) - (float)(first_place + j);
                scored = age >= 0.f ? scored : splat(-INFINITY);
                scored = age < window ? scored : splat(-INFINITY);
            }
            store(column + j * PANEL, scored);
            top = larger(top, scored);
        }
        _Pragma("GCC unroll 4") for (j = 0; j < count; j++) {
            Vec weights = exp2(load(column + j * PANEL) - top);
            store(column + j * PANEL, weights);
            total += weights;
        }
        Vec fade = exp2(old_top - top);
        store(panel.tops + lane, top);
        store(panel.totals + lane, load(panel.totals + lane) * fade + total);
        scale_column(sums + lane, op.head_dim, fade);
    }
}

// Queries `first` to `first + count` of one KV head.
template <class T>
void prefill_block(const Attend& op, const Team& team, Index b, Index kv_head, Index first, Index count) {
    Index group = op.heads / op.kv_heads, depth = round_up(op.head_dim, RUN), panel_count = ceil_div(count, PANEL);
    float* queries = team.own;                      // (panels, depth, PANEL)
    float* sums = queries + BLOCK_QUERIES * depth;  // (panels, depth, PANEL)
    float* keys = sums + BLOCK_QUERIES * depth;     // (BLOCK_KEYS, depth)
    float* values = keys + BLOCK_KEYS * depth;      // (BLOCK_KEYS, depth)
    float* scores = values + BLOCK_KEYS * depth;    // (BLOCK_KEYS, PANEL)

    Index offset = op.ends[b] - op.tokens;  // the position of token 0
    Range places = {visible_places(op, offset + first / group).begin,
                   visible_places(op, offset + (first + count - 1) / group).end};
    PanelState panels[BLOCK_QUERIES / PANEL];
    memset(sums, 0, panel_count * depth * PANEL * sizeof(float));
    for (Index p = 0; p < panel_count; p++) {
        PanelState& panel = panels[p];
        Index begin = first + p * PANEL;
        panel.lanes = min(PANEL, count - p * PANEL);
        T* rows[PANEL];
        for (Index lane = 0; lane < PANEL; lane++) {
            Index query = begin + min(lane, panel.lanes - 1);
            rows[lane] = head<T>(op.query, b, query / group, kv_head * group + query % group);
            panel.tops[lane] = UNSEEN;
            panel.totals[lane] = 0;
            panel.positions[lane] = offset + query / group - places.begin;
        }
        pack_panel(rows, panel.lanes, op.head_dim, queries + p * depth * PANEL);
        Range oldest = visible_places(op, offset + begin / group);
        Range newest = visible_places(op, offset + (begin + panel.lanes - 1) / group);
        panel.places = {oldest.begin, newest.end};
        panel.common_places = {newest.begin, oldest.end};
    }

    for (Index start = places.begin; start < places.end; start += BLOCK_KEYS) {
        Index end = min(start + BLOCK_KEYS, places.end);
        for (Index j = 0; j < round_up(end - start, PANEL_ROWS); j++) {
            Index place = min(start + j, end - 1);
            to_words(head<T>(op.keys, slot_of(op, b), place, kv_head), keys + j * depth, op.head_dim);
            to_floats(head<T>(op.values, slot_of(op, b), place, kv_head), values + j * depth, op.head_dim);
        }
        for (Index p = 0; p < panel_count; p++) {
            PanelState& panel = panels[p];
            Index seen = min(end, panel.places.end) - start;
            if (seen <= 0 || end <= panel.places.begin) continue;
            float *panel_queries = queries + p * depth * PANEL, *panel_sums = sums + p * depth * PANEL;
            for (Index j = 0; j < seen; j += PANEL_ROWS)
                panel_tile<T>(keys + j * depth, depth, 1, panel_queries, panel.lanes, count_words<T>(op.head_dim),
                              scores + j * PANEL, false);
            bool masked = start < panel.common_places.begin || start + seen > panel.common_places.end;
            weigh_panel(op, panel, scores, start - places.begin, seen, masked, panel_sums);
            for (Index i = 0; i < op.head_dim; i += PANEL_ROWS)  // in floats: pairs would round the weights
                panel_tile<float>(values + i, 1, depth, scores, panel.lanes, seen, panel_sums + i * PANEL, true);
        }
    }

    for (Index p = 0; p < panel_count; p++) {
        float* panel_sums = sums + p * depth * PANEL;
        for (Index lane = 0; lane < PANEL; lane += LANES) {
            Vec total = load(panels[p].totals + lane);
            scale_column(panel_sums + lane, op.head_dim, total == 0.f ? Vec{} : 1.f / total);
        }
        T* rows[PANEL];
        for (Index lane = 0, query = first + p * PANEL; lane < PANEL; lane++, query++) {
            Index out_head = (b * op.tokens + query / group) * op.heads + kv_head * group + query % group;
            rows[lane] = (T*)op.out + out_head * op.head_dim;
        }
        unpack_panel<T>(panel_sums, panels[p].lanes, op.head_dim, nullptr, rows);
    }
}

template <class T> void prefill(const Attend& op, const Team& team) {
    Index queries = count_queries(op), groups = op.batch * op.kv_heads;
    // Smaller blocks when there would be too few for the threads to finish together.
    Index block = min(BLOCK_QUERIES, round_up(ceil_div(queries * groups, 2 * team.size), PANEL));
    Index blocks = ceil_div(queries, block);
    for (Index task; (task = team.take_task()) < groups * blocks;) {
        Index group = task / blocks, first = (blocks - 1 - task % blocks) * block;  // the longest first
        prefill_block<T>(op, team, group / op.kv_heads, group % op.kv_heads, first, min(block, queries - first));
    }
}
