// The two register tiles that every matrix product here is made of.
#pragma once

// The second level can have more lines on their way from memory than the first.
INLINE void prefetch_to_l2(const void* from, Index bytes) {
    for (Index i = 0; i < bytes; i += 64) __builtin_prefetch((const char*)from + i, 0, 2);
}

// Asks for what is needed next, at an even pace. Four streams keep more loads in flight than one does.
struct Fetch {
    const char* next;
    Index spacing, step;  // in bytes: between the streams, and from one call to the next

    template <int BYTES> INLINE void advance() {
        UNROLL for (int s = 0; s < 4; s++) prefetch_to_l2(next + s * spacing, BYTES);
        next += step;
    }
};

// ---- Few tokens: dot products with four rows at a time, which are read where they lie ----

// Three quarters of the registers hold sums.
#if FA_LANES == 16 || defined(__aarch64__)
constexpr int DOT_TOKENS = 6;
#else
constexpr int DOT_TOKENS = 3;
#endif

// sums[t][r] += x[t] * rows[r], lane by lane, over one run. x is as to_runs leaves it. Both move on to the next run.
template <int TOKENS, class T>
INLINE void dot_run(Vec (&sums)[TOKENS][4], const T* (&rows)[4], const float*& x, Index available = RUN) {
    constexpr int ROWS = TOKENS == 3 && DOT_TOKENS == 3 ? 2 : 4;  // as many as there are registers for
    UNROLL for (int first = 0; first < 4; first += ROWS)
        UNROLL for (int part = 0; part < RUN_PARTS<T>; part++) {
            Vec weights[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) weights[r] = load_part(rows[first + r], part, available);
            UNROLL for (int t = 0; t < TOKENS; t++) {
                Vec inputs = load(x + t * RUN_WORDS<T> + part * LANES);
                UNROLL for (int r = 0; r < ROWS; r++) accumulate<T>(sums[t][first + r], weights[r], inputs);
            }
            if constexpr (TOKENS > DOT_TOKENS * 2 / 3) forget_loads();
        }
    UNROLL for (int r = 0; r < 4; r++) rows[r] += RUN;
    x += TOKENS * RUN_WORDS<T>;
}

// ---- Many tokens: a panel holds PANEL tokens side by side, one to a lane ----

constexpr int PANEL_VECTORS = 3, PANEL = PANEL_VECTORS * LANES, PANEL_ROWS = LANES == 16 ? 8 : 4;

// out[r][token] (+)= sum over i of a[r * row_stride + i * depth_stride] * panel[i][token], for PANEL_ROWS rows.
// Both factors hold words of T, and `depth` counts words.
template <class T, int VECTORS = PANEL_VECTORS>
INLINE void panel_tile(const float* a, Index row_stride, Index depth_stride, const float* panel, Index tokens,
                       Index depth, float* out, bool is_added) {
    if constexpr (VECTORS > 1)
        if (tokens <= (VECTORS - 1) * LANES)
            return panel_tile<T, VECTORS - 1>(a, row_stride, depth_stride, panel, tokens, depth, out, is_added);
    Vec sums[PANEL_ROWS][VECTORS];
    UNROLL for (int r = 0; r < PANEL_ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = is_added ? load(out + r * PANEL + v * LANES) : Vec{};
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
