// The two register tiles that every matrix product here is made of.
#pragma once

// The second level can have more lines on their way from memory than the first.
INLINE void prefetch_to_l2(const void* from, Index bytes) {
    for (Index i = 0; i < bytes; i += 64) __builtin_prefetch((const char*)from + i, 0, 2);
}

// ---- Few tokens: dot products with four rows that are read straight from memory ----

// Half of the registers hold sums. More would spill some, which costs far more than it saves.
#if FA_LANES == 16 || defined(__aarch64__)
constexpr int DOT_TOKENS = 4;
#else
constexpr int DOT_TOKENS = 2;
#endif

// What a tile pulls into the cache for later: from `distance` bytes past each row's start, `step` bytes a run.
struct Lookahead { Index distance, step; };

template <int TOKENS, class T>
INLINE void dot_run(Vec (&sums)[TOKENS][4], const T* const (&rows)[4], const float* x, Index x_stride, Index i,
                    Index available) {
    UNROLL for (int part = 0; part < RUN_PARTS<T>; part++) {
        Vec inputs[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) inputs[t] = load(x + t * x_stride + i / PER_WORD<T> + part * LANES);
        UNROLL for (int r = 0; r < 4; r++) {
            Vec weights = load_part(rows[r] + i, part, available);
            UNROLL for (int t = 0; t < TOKENS; t++) sums[t][r] = add_products<T>(sums[t][r], weights, inputs[t]);
        }
    }
}

// out[t * out_stride + r] = x[t] . rows[r], for `tokens` <= TOKENS rows of x in run order.
template <class T, int TOKENS = DOT_TOKENS>
INLINE void dot_tile(const T* const (&rows)[4], const float* x, Index tokens, Index depth, float* out,
                     Index out_stride, Lookahead ahead) {
    if constexpr (TOKENS > 1)
        if (tokens < TOKENS) return dot_tile<T, TOKENS - 1>(rows, x, tokens, depth, out, out_stride, ahead);
    Vec sums[TOKENS][4] = {};
    Index x_stride = round_up(depth, RUN), i = 0;
    for (Index offset = ahead.distance; i + RUN <= depth; i += RUN, offset += ahead.step) {
        UNROLL for (int r = 0; r < 4; r++) prefetch_to_l2((const char*)rows[r] + offset, RUN * sizeof(T));
        dot_run(sums, rows, x, x_stride, i, RUN);
    }
    if (i < depth) dot_run(sums, rows, x, x_stride, i, depth - i);
    UNROLL for (int t = 0; t < TOKENS; t++) write(out + t * out_stride, sum_each(sums[t]));
}

// ---- Many tokens: a panel holds PANEL tokens side by side, one to a lane ----

constexpr int PANEL_VECTORS = 3, PANEL = PANEL_VECTORS * LANES, PANEL_ROWS = LANES == 16 ? 8 : 4;

// out[r][token] (+)= sum over i of a[r * row_stride + i * depth_stride] * panel[i][token], for PANEL_ROWS rows.
// Both factors hold words of T, and `depth` counts words.
template <class T, int VECTORS = PANEL_VECTORS>
INLINE void panel_tile(const float* a, Index row_stride, Index depth_stride, const float* panel, Index tokens,
                       Index depth, float* out, bool accumulate) {
    if constexpr (VECTORS > 1)
        if (tokens <= (VECTORS - 1) * LANES)
            return panel_tile<T, VECTORS - 1>(a, row_stride, depth_stride, panel, tokens, depth, out, accumulate);
    Vec sums[PANEL_ROWS][VECTORS];
    UNROLL for (int r = 0; r < PANEL_ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = accumulate ? load(out + r * PANEL + v * LANES) : Vec{};
    _Pragma("GCC unroll 4") for (Index i = 0; i < depth; i++, a += depth_stride, panel += PANEL) {
        Vec inputs[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) inputs[v] = load(panel + v * LANES);
        UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
            Vec factor = splat(a[r * row_stride]);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = add_products<T>(sums[r][v], factor, inputs[v]);
        }
    }
    UNROLL for (int r = 0; r < PANEL_ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(out + r * PANEL + v * LANES, sums[r][v]);
}

// panel[i][token] = word i of rows[token]. Spare lanes of the last vector repeat the last token.
template <class T> void pack_panel(T* const* rows, Index tokens, Index depth, float* panel) {
    for (Index first = 0; first < tokens; first += LANES)
        for (Index i = 0; i < depth; i += LANES * PER_WORD<T>) {
            Vec block[LANES];
            UNROLL for (int t = 0; t < LANES; t++)
                block[t] = load_words(rows[min(first + t, tokens - 1)] + i, depth - i);
            transpose(block);
            UNROLL for (int r = 0; r < LANES; r++) store(panel + (i / PER_WORD<T> + r) * PANEL + first, block[r]);
        }
}

// rows[token][i] = panel[i][token] + bias[i].
template <class T> void unpack_panel(const float* panel, Index tokens, Index depth, const T* bias, T* const* rows) {
    for (Index first = 0; first < tokens; first += LANES)
        for (Index i = 0; i < depth; i += LANES) {
            Vec block[LANES], added = bias ? load(bias + i, depth - i) : Vec{};
            UNROLL for (int r = 0; r < LANES; r++) block[r] = load(panel + (i + r) * PANEL + first);
            transpose(block);
            UNROLL for (int t = 0; t < LANES; t++)
                if (first + t < tokens) store(rows[first + t] + i, block[t] + added, depth - i);
        }
}
