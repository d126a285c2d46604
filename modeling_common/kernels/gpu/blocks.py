"""Reads GGUF's quantised blocks where they lie. A thread takes eight weights in a row, which share their scale.

`matrix` points to 32-bit words, and offsets count bytes. Most blocks start at any even byte.
"""

import triton
import triton.language as tl

from .primitives import INTERPRETED

FORMATS = ("q8_0", "q4_0", "q5_0", "q4_K", "q5_K", "q6_K")
NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.jit
def read_octets(matrix, rows, octets, FORMAT: tl.constexpr, ROW_BYTES: tl.constexpr):
    """Weights 8i to 8i + 7 of each row in `rows`, for its i in `octets`.

    Returns two words, which `levels_of` turns into eight levels; and a scale and an offset: level * scale - offset.
    """
    matrix += rows * ROW_BYTES // 4
    starts = rows * ROW_BYTES % 4 if ROW_BYTES % 4 else 0  # a constant lets the rows share their address arithmetic
    if FORMAT == "q8_0":
        low, high, scale, offset = _q8_0(matrix, starts, octets)
    elif FORMAT == "q4_0":
        low, high, scale, offset = _q4_0_or_q5_0(matrix, starts, octets, False)
    elif FORMAT == "q5_0":
        low, high, scale, offset = _q4_0_or_q5_0(matrix, starts, octets, True)
    elif FORMAT == "q4_K":
        low, high, scale, offset = _q4_k_or_q5_k(matrix, octets, False)
    elif FORMAT == "q5_K":
        low, high, scale, offset = _q4_k_or_q5_k(matrix, octets, True)
    else:
        low, high, scale, offset = _q6_k(matrix, starts, octets)
    return low, high, scale, offset + scale * (32768.0 if FORMAT == "q8_0" else 128.0)


@triton.jit
def levels_of(low, high, FORMAT: tl.constexpr):
    """(octets, 8) in float32. Joining, unlike broadcasting, keeps an octet in one thread."""
    words, IS_FULL = tl.join(low, high), FORMAT == "q8_0"
    even = tl.join(_raised(words, 0, IS_FULL), _raised(words, 2, IS_FULL))
    odd = tl.join(_raised(words, 1, IS_FULL), _raised(words, 3, IS_FULL))
    return tl.reshape(tl.join(even, odd), (low.shape[0], 8))


@triton.jit
def _raised(words, BYTE: tl.constexpr, IS_FULL: tl.constexpr):
    """One byte of each word as a float, plus 128; or plus 32768 if it may use all eight bits.

    A GPU converts integers more slowly than its memory delivers them, so the byte is placed in a float's mantissa.
    """
    BASE: tl.constexpr = 0x47000000 if IS_FULL else 0x43000000
    PLACE: tl.constexpr = 8 if IS_FULL else 16
    if INTERPRETED:
        bits = (words >> 8 * BYTE & 0xFF) << PLACE | BASE
    else:  # the same in one instruction
        ORDER: tl.constexpr = 0x3040 + 16 * BYTE if IS_FULL else 0x3400 + 256 * BYTE
        base, order = tl.full((), BASE, tl.int32), tl.full((), ORDER, tl.int32)
        bits = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [base, words, order], tl.int32, True, 1
        )
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load(matrix, at, DTYPE: tl.constexpr):
    return tl.load((matrix.to(tl.pointer_type(tl.uint8)) + at).to(tl.pointer_type(DTYPE)))


@triton.jit
def _two_words(matrix, at):
    """The eight bytes at an even offset. Three aligned words cost less than four halves."""
    words, is_between = matrix + (at >> 2), (at & 2) != 0
    first, second, third = tl.load(words), tl.load(words + 1), tl.load(words + 2, is_between)
    return tl.where(is_between, first >> 16 | second << 16, first), tl.where(
        is_between, second >> 16 | third << 16, second
    )


@triton.jit
def _q8_0(matrix, starts, octets):
    """32 weights: a float16 scale, and 32 signed bytes."""
    block = starts + octets // 4 * 34
    low, high = _two_words(matrix, block + (2 + octets % 4 * 8))
    scale = _load(matrix, block, tl.float16).to(tl.float32)
    signs = tl.full((), 0x80808080, tl.uint32)
    return low ^ signs, high ^ signs, scale, scale * 128


@triton.jit
def _q4_0_or_q5_0(matrix, starts, octets, HAS_FIFTH: tl.constexpr):
    """32 weights: a float16 scale, 32 fifth bits or none, and 16 bytes, whose low nibbles come first."""
    HEADER: tl.constexpr = 6 if HAS_FIFTH else 2
    block, shift = starts + octets // 4 * (HEADER + 16), (octets % 4 // 2 * 4).to(tl.uint32)
    low, high = _two_words(matrix, block + (HEADER + octets % 2 * 8))
    low, high = low >> shift & NIBBLES, high >> shift & NIBBLES
    if HAS_FIFTH:  # the product moves bit i of a nibble to byte i
        fifths = _load(matrix, block + (2 + octets % 4 // 2 * 2), tl.uint16).to(tl.uint32) >> (octets % 2 * 8).to(
            tl.uint32
        )
        low |= (fifths & 15) * 0x02040810 & 0x10101010
        high |= (fifths >> 4 & 15) * 0x02040810 & 0x10101010
    scale = _load(matrix, block, tl.float16).to(tl.float32)
    return low, high, scale, scale * (16 if HAS_FIFTH else 8)


@triton.jit
def _q4_k_or_q5_k(matrix, octets, HAS_FIFTH: tl.constexpr):
    """256 weights in eight parts: two float16 factors, each part's 6-bit scale and minimum, fifth bits, nibbles."""
    HEADER: tl.constexpr = 12 if HAS_FIFTH else 4  # in words, to which these blocks are aligned
    block, part = matrix + octets // 32 * (HEADER + 32), (octets // 4 % 8).to(tl.uint32)
    nibbles = block + (HEADER + octets % 32 // 8 * 8 + octets % 4 * 2)
    low, high = tl.load(nibbles) >> part % 2 * 4 & NIBBLES, tl.load(nibbles + 1) >> part % 2 * 4 & NIBBLES
    if HAS_FIFTH:
        fifths = block + (4 + octets % 4 * 2)
        low |= (tl.load(fifths) >> part & 0x01010101) << 4
        high |= (tl.load(fifths + 1) >> part & 0x01010101) << 4
    # The first four parts have six bits of a byte each. The others have a nibble, and those bytes' top two bits.
    factors, shift = tl.load(block), part % 4 * 8
    scales, minimums, rest = tl.load(block + 1) >> shift, tl.load(block + 2) >> shift, tl.load(block + 3) >> shift
    scale = tl.where(part < 4, scales & 63, rest & 15 | scales >> 2 & 48)
    minimum = tl.where(part < 4, minimums & 63, rest >> 4 & 15 | minimums >> 2 & 48)
    return low, high, _half(factors) * scale.to(tl.float32), _half(factors >> 16) * minimum.to(tl.float32)


@triton.jit
def _half(word):
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _q6_k(matrix, starts, octets):
    """256 weights in two halves of four quarters: nibbles, pairs of high bits, 16 signed scales, a float16 factor."""
    block, half, quarter = starts + octets // 32 * 210, octets // 16 % 2, octets // 4 % 4
    low, high = _two_words(matrix, block + (half * 64 + octets % 8 * 8))
    low_pairs, high_pairs = _two_words(matrix, block + (128 + half * 32 + octets % 4 * 8))
    shift, pair_shift = (quarter // 2 * 4).to(tl.uint32), (quarter * 2).to(tl.uint32)
    low = low >> shift & NIBBLES | (low_pairs >> pair_shift & 0x03030303) << 4
    high = high >> shift & NIBBLES | (high_pairs >> pair_shift & 0x03030303) << 4
    factor = _load(matrix, block + 208, tl.float16).to(tl.float32)
    scale = factor * _load(matrix, block + (192 + octets % 32 // 2), tl.int8).to(tl.float32)
    return low, high, scale, scale * 32
