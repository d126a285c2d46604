// Reads the quantised formats, in the order of interleaving.py: each lane of a vector belongs to one row.
// weights/formats/ describes their blocks. A reader stands for a chunk, which is 256 columns or what is left of a row.
//
// A chunk is made of runs that share a scale. codes(run, word, plane) gives four of a run's columns, from 4 * word on.
//   Small blocks, one to a run:   weight = scale(run) * (code - OFFSET)
//   Large blocks, one to a chunk: weight = unit() * multiple(run) * (code - OFFSET), or with no offset
//                                 weight = unit() * multiple(run) * code - minimum(run)
#pragma once

constexpr int GROUP_ROWS = 16, CHUNK = 256;

template <int BLOCK_SIZE, int BLOCK_BYTES> struct Blocks {
    static constexpr int SIZE = BLOCK_SIZE, BYTES = BLOCK_BYTES, CHUNK_BYTES = CHUNK / SIZE * BYTES * GROUP_ROWS;
    static constexpr bool IS_LARGE = SIZE == CHUNK;
    static constexpr int RUN_SIZE = 32, PLANES = 1, OFFSET = 0;  // unless the format says otherwise

    const uint8_t* chunk;
    int first_row;  // of the group

    // The field at this offset in GGUF's block.
    INLINE Bits field(int offset) const { return read<Bits>(chunk + offset * GROUP_ROWS + first_row * 4); }
    INLINE Vec lone_float16(int offset) const { return load((Float16*)(chunk + offset * GROUP_ROWS) + first_row); }
};

// Moves COUNT bits of every byte from one place in it to another, and clears the rest.
template <int COUNT> INLINE Bits move_bits(Bits x, int from, int to = 0) {
    return (from > to ? x >> (from - to) : x << (to - from)) & (((1u << COUNT) - 1) << to) * 0x01010101;
}

template <int BYTES> struct SmallBlocks : Blocks<32, BYTES> {
    INLINE Vec scale(int run) const { return this->lone_float16(run * BYTES); }
    INLINE Bits nibbles(int offset, int run, int word) const {
        return move_bits<4>(this->field(run * BYTES + offset + word % 4 * 4), word & 4);
    }
};

struct Q4_0Blocks : SmallBlocks<18> {
    static constexpr int BITS = 4, OFFSET = 8;
    INLINE Bits codes(int run, int word, int) const { return nibbles(2, run, word); }
};

struct Q5_0Blocks : SmallBlocks<22> {
    static constexpr int BITS = 5, OFFSET = 16;
    INLINE Bits codes(int run, int word, int) const {
        Bits high = field(run * BYTES + 2) >> word * 4 & 15;  // four neighbouring bits, one for each byte
        high |= high << 14;
        return nibbles(6, run, word) | ((high << 4 | high << 11) & 0x10101010);
    }
};

// Whole bytes would overflow a 16-bit sum at once. There they go as two planes, the low and the high 4 bits.
struct Q8_0Blocks : SmallBlocks<34> {
    static constexpr int PLANES = HAS_DOT ? 1 : 2, BITS = 8 / PLANES;
#ifdef FA_SDOT
    static constexpr int OFFSET = 0;
#else
    static constexpr int OFFSET = 128;
#endif
    INLINE Bits codes(int run, int word, int plane) const {
        return move_bits<BITS>(field(run * BYTES + 2 + word * 4) ^ OFFSET * 0x01010101u, plane * BITS);
    }
};

template <int BYTES> struct BlocksWithMinimums : Blocks<CHUNK, BYTES> {
    INLINE Vec float16(int half) const {
        Shorts bits = __builtin_convertvector(this->field(0) >> 16 * half, Shorts);
        return load((const Float16*)&bits);
    }
    INLINE Bits six_bits(int early_offset, int late_shift, int run) const {  // for four runs, this one among them
        Bits early = this->field(early_offset);
        return run < 4 ? move_bits<6>(early, 0) : move_bits<4>(this->field(12), late_shift) | move_bits<2>(early, 6, 4);
    }
    INLINE Vec unit() const { return float16(0); }
    INLINE Ints multiple(int run) const { return factor(six_bits(4, 0, run), run % 4); }
    INLINE Vec minimum(int run) const { return float16(1) * as_floats(signed_byte(six_bits(8, 4, run), run % 4)); }
    INLINE Bits nibbles(int offset, int run, int word) const {
        return move_bits<4>(this->field(offset + run / 2 * 32 + word * 4), run % 2 * 4);
    }
};

struct Q4_KBlocks : BlocksWithMinimums<144> {
    static constexpr int BITS = 4;
    INLINE Bits codes(int run, int word, int) const { return nibbles(16, run, word); }
};

struct Q5_KBlocks : BlocksWithMinimums<176> {
    static constexpr int BITS = 5;
    INLINE Bits codes(int run, int word, int) const {
        return nibbles(48, run, word) | move_bits<1>(field(16 + word * 4), run, 4);
    }
};

struct Q6_KBlocks : Blocks<CHUNK, 210> {
    static constexpr int BITS = 5, RUN_SIZE = 16, OFFSET = 32;  // less the offset, a code has a sign and 5 bits
    INLINE Vec unit() const { return lone_float16(208); }
    INLINE Ints multiple(int run) const { return factor(field(192 + run / 4 * 4), run % 4); }
    INLINE Bits codes(int run, int word, int) const {
        int half = run / 8, within = run % 8 * 4 + word;
        Bits low = move_bits<4>(field(half * 64 + within % 16 * 4), within / 16 * 4);
        return low | move_bits<2>(field(128 + half * 32 + within % 8 * 4), within / 8 * 2, 4);
    }
};

// A chunk that was read once, for several tokens to use.
template <class F> struct Unpacked {
    static constexpr int RUNS = CHUNK / F::RUN_SIZE, WORDS = F::RUN_SIZE / 4;
    Bits all_codes[RUNS][F::PLANES][WORDS];
    Ints multiples[RUNS];
    Vec scales[RUNS], minimums[RUNS];

    INLINE Bits codes(int run, int word, int plane) const { return all_codes[run][plane][word]; }
    INLINE Vec scale(int run) const { return scales[run]; }
    INLINE Vec unit() const { return scales[0]; }
    INLINE Ints multiple(int run) const { return multiples[run]; }
    INLINE Vec minimum(int run) const { return minimums[run]; }

    INLINE void read_codes(F blocks, int run) {
        UNROLL for (int word = 0; word < WORDS; word++)
            UNROLL for (int plane = 0; plane < F::PLANES; plane++)
                all_codes[run][plane][word] = blocks.codes(run, word, plane);
    }

    NOINLINE static void unpack(F blocks, int runs, Unpacked& __restrict to) {
        if constexpr (F::IS_LARGE) {
            to.scales[0] = blocks.unit();
            UNROLL for (int run = 0; run < RUNS; run++) {
                to.multiples[run] = blocks.multiple(run);
                if constexpr (!F::OFFSET) to.minimums[run] = blocks.minimum(run);
                to.read_codes(blocks, run);
            }
        } else {
            NO_UNROLL for (int run = 0; run < runs; run++) {
                to.scales[run] = blocks.scale(run);
                to.read_codes(blocks, run);
            }
        }
    }
};
