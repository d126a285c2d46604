// out = x . weight^T + bias, reading the weight where and as it is stored.
#pragma once

constexpr Index FEW_TOKENS = LANES == 16 ? 42 : 18;  // past this, panels are faster
constexpr Index BLOCK_TOKENS = 576, BLOCK_OUTPUTS = 96, BLOCK_DEPTH = 96;  // sized for the first two cache levels

Needs needs(const Linear& op) {
    Index depth = round_up(op.inputs, RUN);
    if (op.tokens <= FEW_TOKENS) return {0, op.tokens * depth};
    return {round_up(min(op.tokens, BLOCK_TOKENS), PANEL) * depth, BLOCK_OUTPUTS * (BLOCK_DEPTH + BLOCK_TOKENS)};
}

// ---- Few tokens: bound by memory. One band of the weight's rows is multiplied while the next is fetched ----

constexpr int BAND_ROWS = 16;
constexpr int SPAN_FLOATS = 3072;  // of x, which stay in the first-level cache while a band's rows go by

INLINE Index count_bands(const Linear& op) { return ceil_div(op.outputs, BAND_ROWS); }

template <class T> INLINE Fetch fetch_band(const Linear& op, Index band, Index step) {
    Index band_bytes = BAND_ROWS * op.inputs * sizeof(T);
    return {(const char*)op.weight + band * band_bytes, band_bytes / 4, step};
}

// sums[t][n] += x[t] * band[n], lane by lane, over one or more runs from element `i` on.
template <int TOKENS, class T>
NOINLINE void dot_span(const T* const* band, Index i, Index runs, const float* x, Vec (*sums)[BAND_ROWS],
                       Fetch& fetch) {
    Fetch ahead = fetch;  // in registers
    NO_UNROLL for (int n = 0; n < BAND_ROWS; n += 4) {
        const T* rows[4];
        Vec tile[TOKENS][4];
        UNROLL for (int r = 0; r < 4; r++) {
            rows[r] = band[n + r] + i;
            UNROLL for (int t = 0; t < TOKENS; t++) tile[t][r] = sums[t][n + r];
        }
        const float *inputs = x, *end = x + runs * TOKENS * RUN_WORDS<T>;
        do {
            ahead.advance<RUN * sizeof(T)>();
            dot_run(tile, rows, inputs);
        } while (inputs != end);
        UNROLL for (int r = 0; r < 4; r++)
            UNROLL for (int t = 0; t < TOKENS; t++) sums[t][n + r] = tile[t][r];
    }
    fetch.next = ahead.next;
}

// The outputs from `first` on, for a tile of tokens that is packed in x.
template <class T>
void multiply_band(const Linear& op, Index first, const float* x, int tokens, T* out, Fetch& fetch) {
    Vec sums[DOT_TOKENS][BAND_ROWS];
    for (Index t = 0; t < tokens; t++)
        UNROLL for (int n = 0; n < BAND_ROWS; n++) sums[t][n] = in_register(Vec{});
    const T* band[BAND_ROWS];
    for (Index n = 0; n < BAND_ROWS; n++) band[n] = (T*)op.weight + min(first + n, op.outputs - 1) * op.inputs;
    auto add_span = [&](Index i, Index runs) {
        with_constant<DOT_TOKENS>(tokens, [&](auto count) { dot_span<count()>(band, i, runs, x, sums, fetch); });
        x += runs * tokens * RUN_WORDS<T>;
    };
    Index runs = op.inputs / RUN, span = SPAN_FLOATS / RUN / tokens;
    for (Index run = 0; run < runs; run += span) add_span(run * RUN, min(span, runs - run));
    if (Index rest = op.inputs % RUN) {
        T padded[BAND_ROWS][RUN] = {};
        for (Index n = 0; n < BAND_ROWS; n++) band[n] = (T*)memcpy(padded[n], band[n] + runs * RUN, rest * sizeof(T));
        add_span(0, 1);
    }
    for (Index n = first; n < min(first + BAND_ROWS, op.outputs); n += LANES) {
        Vec bias = op.bias ? load((T*)op.bias + n, op.outputs - n) : Vec{};
        for (Index t = 0; t < tokens; t++)
            store(out + t * op.outputs + n, sum_all(sums[t] + n - first) + bias, op.outputs - n);
    }
}

// `following` is the next such product, or null. A thread fetches its first band of that during its last one of this.
template <class T> void stream_weights(const Linear& op, const Linear* following, const Team& team) {
    Tiling<DOT_TOKENS> tiles{op.tokens};
    Index depth = round_up(op.inputs, RUN), step = ceil_div(RUN * sizeof(T), tiles.count);
    for (Index tile = 0; tile < tiles.count; tile++)
        for (Index t = 0, first = tiles.begin(tile); t < tiles.length(tile); t++)
            to_runs(row<T>(op.x, first + t), team.own + first * depth, op.inputs, t, tiles.length(tile));
    for (Range bands = team.first_part(count_bands(op)); !bands.is_empty();) {
        Index first = bands.begin++ * BAND_ROWS;
        if (bands.is_empty()) bands = team.next_part(count_bands(op));
        Fetch fetch{(const char*)team.own, 0, 0};
        if (!bands.is_empty()) fetch = fetch_band<T>(op, bands.begin, step);
        else if (following) fetch = fetch_band<T>(*following, team.first_part(count_bands(*following)).begin, step);
        for (Index tile = 0; tile < tiles.count; tile++) {
            Index t = tiles.begin(tile);
            multiply_band(op, first, team.own + t * depth, tiles.length(tile), (T*)op.out + t * op.outputs, fetch);
        }
    }
}

// ---- Many tokens: bound by arithmetic ----

// Some of the outputs, for the `tokens` that are in the team's panels.
template <class T> void multiply_block(const Linear& op, const Team& team, T* out, Index tokens, Range features) {
    Index outputs = features.end - features.begin, panel_depth = round_up(op.inputs, RUN) / PER_WORD<T>;
    float* weights = team.own;                            // (BLOCK_OUTPUTS, BLOCK_DEPTH)
    float* sums = weights + BLOCK_OUTPUTS * BLOCK_DEPTH;  // (panels, BLOCK_OUTPUTS, PANEL)
    const T* block = (T*)op.weight + features.begin * op.inputs;
    for (Index i = 0; i < op.inputs; i += BLOCK_DEPTH * PER_WORD<T>) {
        Index inputs = min(BLOCK_DEPTH * PER_WORD<T>, op.inputs - i);
        Index word = count_words<T>(i), depth = count_words<T>(inputs);
        for (Index n = 0; n < round_up(outputs, PANEL_ROWS); n++)
            to_words(block + min(n, outputs - 1) * op.inputs + i, weights + n * BLOCK_DEPTH, inputs);
        for (Index t = 0; t < tokens; t += PANEL) {
            const float* panel = team.shared + t * panel_depth + word * PANEL;
            const float* next_panel =
                t + PANEL < tokens ? panel + PANEL * panel_depth : team.shared + (word + depth) * PANEL;
            for (Index n = 0; n < outputs; n += PANEL_ROWS) {
                // Each tile fetches its share of the next panel, and the first panel's tiles the next weights.
                constexpr Index SHARE = BLOCK_DEPTH * PANEL / BLOCK_OUTPUTS;
                prefetch_to_l2(next_panel + n * SHARE, PANEL_ROWS * SHARE * sizeof(float));
                for (Index r = 0; t == 0 && r < PANEL_ROWS; r++)
                    prefetch_to_l2(block + (n + r) * op.inputs + i + inputs, inputs * sizeof(T));
                panel_tile<T>(weights + n * BLOCK_DEPTH, BLOCK_DEPTH, 1, panel, tokens - t, depth,
                              sums + t * BLOCK_OUTPUTS + n * PANEL, i > 0);
            }
        }
    }
    for (Index t = 0; t < tokens; t += PANEL) {
        T* rows[PANEL];
        for (Index lane = 0; lane < PANEL; lane++) rows[lane] = out + (t + lane) * op.outputs + features.begin;
        const T* bias = op.bias ? (T*)op.bias + features.begin : nullptr;
        unpack_panel(sums + t * BLOCK_OUTPUTS, min(PANEL, tokens - t), outputs, bias, rows);
    }
}

// Bound by arithmetic. The tokens are packed into panels, and the weight is copied a small block at a time.
template <class T> void multiply_panels(const Linear& op, const Team& team) {
    Index blocks = round_up(ceil_div(op.outputs, BLOCK_OUTPUTS), team.size);  // the same number for each thread
    Index block = round_up(ceil_div(op.outputs, blocks), LANES), depth = round_up(op.inputs, RUN) / PER_WORD<T>;
    for (Index start = 0; start < op.tokens; start += BLOCK_TOKENS) {
        Index tokens = min(BLOCK_TOKENS, op.tokens - start);
        if (start) team.barrier();
        Range panels = team.share(ceil_div(tokens, PANEL));
        for (Index t = panels.begin * PANEL; t < panels.end * PANEL; t += PANEL) {
            T* rows[PANEL];
            for (Index lane = 0; lane < PANEL; lane++) rows[lane] = row<T>(op.x, start + t + lane);
            pack_panel(rows, min(PANEL, tokens - t), op.inputs, team.shared + t * depth);
        }
        team.barrier();
        for (Index first; (first = team.take_task() * block) < op.outputs;)
            multiply_block(op, team, (T*)op.out + start * op.outputs, tokens, {first, min(first + block, op.outputs)});
    }
}

template <class T> void linear(const Linear& op, const Linear* following, const Team& team) {
    op.tokens <= FEW_TOKENS ? stream_weights<T>(op, following, team) : multiply_panels<T>(op, team);
}
