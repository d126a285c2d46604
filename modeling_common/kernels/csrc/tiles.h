// The two register tiles that every matrix product here is made of.
#pragma once

// ---- Few tokens: dot products with four rows that are read straight from memory ----

constexpr int DOT_TOKENS = LANES == 16 ? 6 : 3;

// What a tile pulls into the cache for later: from `distance` bytes past each row's start, `step` bytes a run.
struct Lookahead { Index distance, step; };

template <int TOKENS, class T>
INLINE void dot_run(Vec (&sums)[TOKENS][4], const T* const (&rows)[4], const float* x, Index x_stride, Index i,
                    Index available) {
    UNROLL for (int half = 0; half < 2; half++) {
        Vec inputs[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) inputs[t] = load(x + t * x_stride + i + half * LANES);
        UNROLL for (int r = 0; r < 4; r++) {
            Vec weights = load_half<(TOKENS > 2)>(rows[r] + i, half, available);
            UNROLL for (int t = 0; t < TOKENS; t++) sums[t][r] += weights * inputs[t];
        }
        if (TOKENS > 1) asm volatile("" ::: "memory");  // load the rows again: keeping them would spill the sums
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
        UNROLL for (int r = 0; r < 4; r++)
            UNROLL for (unsigned line = 0; line < RUN * sizeof(T); line += 64)
                __builtin_prefetch((const char*)rows[r] + offset + line);
        dot_run(sums, rows, x, x_stride, i, RUN);
    }
    if (i < depth) dot_run(sums, rows, x, x_stride, i, depth - i);
    UNROLL for (int t = 0; t < TOKENS; t++) write(out + t * out_stride, sum_each(sums[t]));
}

// ---- Many tokens: a panel holds PANEL tokens side by side, one to a lane ----

constexpr int PANEL_VECTORS = 3, PANEL = PANEL_VECTORS * LANES, PANEL_ROWS = LANES == 16 ? 8 : 4;

// out[r][token] (+)= sum over i of a[r * row_stride + i * depth_stride] * panel[i][token], for PANEL_ROWS rows.
template <int VECTORS = PANEL_VECTORS>
INLINE void panel_tile(const float* a, Index row_stride, Index depth_stride, const float* panel, Index tokens,
                       Index depth, float* out, bool accumulate) {
    if constexpr (VECTORS > 1)
        if (tokens <= (VECTORS - 1) * LANES)
            return panel_tile<VECTORS - 1>(a, row_stride, depth_stride, panel, tokens, depth, out, accumulate);
    Vec sums[PANEL_ROWS][VECTORS];
    UNROLL for (int r = 0; r < PANEL_ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = accumulate ? load(out + r * PANEL + v * LANES) : Vec{};
    _Pragma("GCC unroll 4") for (Index i = 0; i < depth; i++, a += depth_stride, panel += PANEL) {
        Vec inputs[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) inputs[v] = load(panel + v * LANES);
        UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
            Vec factor = splat(a[r * row_stride]);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += factor * inputs[v];
        }
    }
    UNROLL for (int r = 0; r < PANEL_ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(out + r * PANEL + v * LANES, sums[r][v]);
}
