// Cuts a count of tokens into register tiles.
#pragma once

// The fewest tiles of at most MOST tokens, as equal as they can be. A small tile costs more for each of its tokens.
template <int MOST> struct Tiling {
    Index tokens, count = ceil_div(tokens, MOST), size = tokens / count, larger = tokens % count;
    INLINE Index begin(Index tile) const { return tile * size + min(tile, larger); }
    INLINE Index length(Index tile) const { return size + (tile < larger); }
};

// Calls `function` with a count from LEAST to MOST, as a constant that the compiler knows.
template <int MOST, int LEAST = 1, class Function> INLINE void with_constant(Index count, Function function) {
    if constexpr (MOST > LEAST)
        if (count < MOST) return with_constant<MOST - 1, LEAST>(count, function);
    function(std::integral_constant<int, MOST>{});
}
