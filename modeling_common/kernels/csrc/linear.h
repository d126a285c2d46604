// out = x . weight^T + bias, reading the weight where and as it is stored.
#pragma once

constexpr Index FEW_TOKENS = 15;
constexpr Index BLOCK_TOKENS = 576, BLOCK_OUTPUTS = 48, BLOCK_DEPTH = 192;  // sized for the first two cache levels

Needs needs(const Linear& op, int) {
    Index depth = round_up(op.inputs, RUN);
    if (op.tokens <= FEW_TOKENS) return {0, op.tokens * (depth + op.outputs + 2 * RUN)};
    return {round_up(min(op.tokens, BLOCK_TOKENS), PANEL) * depth, BLOCK_OUTPUTS * (BLOCK_DEPTH + BLOCK_TOKENS)};
}

// Bound by memory. Each thread reads its share of the weight once, as four far-apart streams, which keeps
// more loads in flight than one stream does.
template <class T> void stream_weights(const Linear& op, const Team& team) {
    Range share = team.share(op.outputs);
    Index outputs = share.end - share.begin, quarter = ceil_div(outputs, 4);
    Index depth = round_up(op.inputs, RUN), sums_stride = 4 * quarter;
    float *x = team.own, *sums = x + op.tokens * depth;  // sums: (tokens, quarter, 4)
    for (Index t = 0; t < op.tokens; t++) to_runs(row<T>(op.x, t), x + t * depth, op.inputs, 1.f);

    // A row takes several passes when there are more tokens than a tile holds. They share the next row's fetch.
    Index passes = ceil_div(op.tokens, DOT_TOKENS), row_bytes = op.inputs * sizeof(T);
    Index distance = passes == 1 ? 512 : row_bytes + 256, pass_bytes = row_bytes / passes;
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
        for (Index r = 0, first = share.begin; r < 4 && first < share.end; r++, first += quarter)
            gather(sums + t * sums_stride + r, 4, (T*)op.out + t * op.outputs + first, min(quarter, share.end - first),
                   1.f, op.bias ? (T*)op.bias + first : nullptr);
}

// `outputs` features from `first` on, for the tokens in the team's panels.
template <class T> void multiply_block(const Linear& op, const Team& team, T* out, Index tokens, Index first) {
    Index outputs = min(BLOCK_OUTPUTS, op.outputs - first), padded_inputs = round_up(op.inputs, RUN);
    float* weights = team.own;                            // (BLOCK_OUTPUTS, BLOCK_DEPTH)
    float* sums = weights + BLOCK_OUTPUTS * BLOCK_DEPTH;  // (panels, BLOCK_OUTPUTS, PANEL)
    const T* block = (T*)op.weight + first * op.inputs;
    for (Index i = 0; i < op.inputs; i += BLOCK_DEPTH) {
        Index depth = min(BLOCK_DEPTH, op.inputs - i);
        for (Index n = 0; n < round_up(outputs, PANEL_ROWS); n++)
            to_floats(block + min(n, outputs - 1) * op.inputs + i, weights + n * BLOCK_DEPTH, depth);
        for (Index t = 0; t < tokens; t += PANEL)
            for (Index n = 0; n < outputs; n += PANEL_ROWS)
                panel_tile(weights + n * BLOCK_DEPTH, BLOCK_DEPTH, 1, team.shared + t * padded_inputs + i * PANEL,
                           tokens - t, depth, sums + t * BLOCK_OUTPUTS + n * PANEL, i > 0);
    }
    for (Index t = 0; t < tokens; t++)
        gather(sums + t / PANEL * PANEL * BLOCK_OUTPUTS + t % PANEL, PANEL, out + t * op.outputs + first, outputs, 1.f,
               op.bias ? (T*)op.bias + first : nullptr);
}

// Bound by arithmetic. The tokens are packed into panels, and the weight is widened a small block at a time.
template <class T> void multiply_panels(const Linear& op, const Team& team) {
    Index depth = round_up(op.inputs, RUN);
    for (Index start = 0; start < op.tokens; start += BLOCK_TOKENS) {
        Index tokens = min(BLOCK_TOKENS, op.tokens - start);
        if (start) team.barrier();
        Range panels = team.share(ceil_div(tokens, PANEL));
        for (Index p = panels.begin; p < panels.end; p++)
            for (Index i = 0; i < op.inputs; i += BLOCK_DEPTH)
                for (Index lane = 0; lane < PANEL; lane++)
                    scatter(row<T>(op.x, start + min(p * PANEL + lane, tokens - 1)) + i,
                            team.shared + (p * depth + i) * PANEL + lane, PANEL, min(BLOCK_DEPTH, op.inputs - i), 1.f);
        team.barrier();
        for (Index first; (first = team.take_task() * BLOCK_OUTPUTS) < op.outputs;)
            multiply_block(op, team, (T*)op.out + start * op.outputs, tokens, first);
    }
}

template <class T> void linear(const Linear& op, const Team& team) {
    op.tokens <= FEW_TOKENS ? stream_weights<T>(op, team) : multiply_panels<T>(op, team);
}
