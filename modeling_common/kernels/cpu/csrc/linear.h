// out = x . weight^T + bias, reading the weight where and as it is stored.
#pragma once

constexpr Index FEW_TOKENS = 15;
constexpr Index BLOCK_TOKENS = 576, BLOCK_OUTPUTS = 96, BLOCK_DEPTH = 96;  // sized for the first two cache levels

Needs needs(const Linear& op, int threads) {
    Index depth = round_up(op.inputs, RUN);
    if (op.tokens <= FEW_TOKENS) return {op.tokens * (op.outputs + 4 * threads) + 4 * LANES, op.tokens * depth};
    return {round_up(min(op.tokens, BLOCK_TOKENS), PANEL) * depth, BLOCK_OUTPUTS * (BLOCK_DEPTH + BLOCK_TOKENS)};
}

// Bound by memory. Each thread reads its share of the weight once, as four far-apart streams, which keeps
// more loads in flight than one stream does.
template <class T> void stream_weights(const Linear& op, const Team& team) {
    Range share = team.share(op.outputs);
    Index outputs = share.end - share.begin, quarter = ceil_div(outputs, 4);
    Index depth = round_up(op.inputs, RUN), sums_stride = 4 * quarter;
    float* x = team.own;                                                       // (tokens, depth)
    float* sums = team.shared + op.tokens * (share.begin + 4 * team.thread);  // (tokens, quarter, 4)
    for (Index t = 0; t < op.tokens; t++) to_runs(row<T>(op.x, t), x + t * depth, op.inputs);

    // A row takes several passes when there are more tokens than a tile holds. They share the next row's fetch.
    Index passes = ceil_div(op.tokens, DOT_TOKENS), row_bytes = op.inputs * sizeof(T);
    Index distance = (passes == 1 ? 0 : row_bytes) + 1024, pass_bytes = row_bytes / passes;
    Index step = ceil_div(RUN * sizeof(T), passes);
    for (Index n = 0; n < quarter; n++) {
        const T* rows[4];
        UNROLL for (int r = 0; r < 4; r++)
            rows[r] = (T*)op.weight + min(share.begin + r * quarter + n, share.end - 1) * op.inputs;
        for (Index pass = 0, t = 0; pass < passes; pass++, t += DOT_TOKENS)
            dot_tile(rows, x + t * depth, op.tokens - t, op.inputs, sums + t * sums_stride + 4 * n, sums_stride,
                     {distance + pass * pass_bytes, step});
    }
    for (Index t = 0; t < op.tokens; t++)
        for (Index r = 0, first = share.begin; r < 4; r++, first += quarter)
            for (Index n = 0, count = min(quarter, share.end - first); n < count; n += LANES) {
                Vec sum;
                UNROLL for (int lane = 0; lane < LANES; lane++) sum[lane] = sums[t * sums_stride + 4 * (n + lane) + r];
                if (op.bias) sum += load((T*)op.bias + first + n, count - n);
                store((T*)op.out + t * op.outputs + first + n, sum, count - n);
            }
}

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

template <class T> void linear(const Linear& op, const Team& team) {
    op.tokens <= FEW_TOKENS ? stream_weights<T>(op, team) : multiply_panels<T>(op, team);
}
