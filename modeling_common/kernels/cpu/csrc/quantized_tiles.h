// The register tile of a quantised product: one chunk of TOKENS tokens times VECTORS vectors of rows.
// `Source` is the format F's own reader, or Unpacked<F>.
#pragma once

#define EACH_SUM UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int v = 0; v < VECTORS; v++)

// totals += multiple * (a run's codes . the tokens' codes)
template <class F, class Source, int TOKENS, int VECTORS>
INLINE void add_run(Ints (&totals)[TOKENS][VECTORS], const Source* rows, const Rounded* x, int run) {
    constexpr int WORDS = F::RUN_SIZE / 4, DOTS = most_dots(F::BITS) < WORDS ? most_dots(F::BITS) : WORDS;
    UNROLL for (int plane = 0; plane < F::PLANES; plane++)
        UNROLL for (int first = 0; first < WORDS; first += DOTS) {
            Ints partials[TOKENS][VECTORS] = {};
            forget_loads();
            if constexpr (F::IS_LARGE && F::OFFSET) EACH_SUM partials[t][v] += x[t].starts[run];
            UNROLL for (int word = first; word < first + DOTS; word++) {
                Bits codes[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = rows[v].codes(run, word, plane);
                // gcc would load them again for each token of a small tile, and 9 tokens would take longer than 12.
                if constexpr (HAS_DOT) UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = in_register(codes[v]);
                EACH_SUM partials[t][v] = in_register(add_dot(partials[t][v], codes[v], x[t].word(run * WORDS + word)));
            }
            EACH_SUM {
                if constexpr (F::IS_LARGE) totals[t][v] += times(partials[t][v], rows[v].multiple(run));
                else totals[t][v] += times(partials[t][v], factor(1 << plane * F::BITS));
            }
        }
}

// `each_run` is called once a run, so that memory is asked for at an even pace.
template <class F, int TOKENS, int VECTORS, class Source, class Callback>
INLINE void add_chunk(Vec (*sums)[VECTORS], const Source* rows, const Rounded* x, int runs, Callback& each_run) {
    constexpr int RUNS = CHUNK / F::RUN_SIZE;
    Vec out[TOKENS][VECTORS];
    if constexpr (F::IS_LARGE) {
        Ints totals[TOKENS][VECTORS] = {};
        if constexpr (std::is_same_v<Source, F>) {  // where a run's bits lie must be known when compiling
            UNROLL for (int run = 0; run < RUNS; run++) each_run(), add_run<F>(totals, rows, x, run);
        } else {
            NO_UNROLL for (int run = 0; run < RUNS; run++) each_run(), add_run<F>(totals, rows, x, run);
        }
        forget_loads();
        EACH_SUM out[t][v] = sums[t][v] + as_floats(totals[t][v]) * (rows[v].unit() * x[t].scales[0]);
        if constexpr (!F::OFFSET)
            UNROLL for (int run = 0; run < RUNS; run++) EACH_SUM out[t][v] += rows[v].minimum(run) * x[t].sums[run];
    } else {
        EACH_SUM out[t][v] = sums[t][v];
        NO_UNROLL for (int run = 0; run < runs; run++) {
            Ints totals[TOKENS][VECTORS] = {};
            each_run(), add_run<F>(totals, rows, x, run);
            EACH_SUM out[t][v] += rows[v].scale(run) * (as_floats(totals[t][v]) * x[t].scales[run] + x[t].sums[run]);
        }
    }
    EACH_SUM sums[t][v] = out[t][v];
}
