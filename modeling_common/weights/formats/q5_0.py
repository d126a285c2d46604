"""32 weights: a float16 scale, the fifth bit of each, and the low 4 bits of each. weight = scale * (code - 16)."""

from torch import Tensor

from .fields import read_float16, split_bits


def expand(blocks: Tensor) -> Tensor:
    scale, high_bits, nibbles = blocks.split([2, 4, 16], dim=1)
    codes = split_bits(nibbles, 4).flatten(1) | split_bits(high_bits, 1).mT.flatten(1) << 4
    return read_float16(scale) * (codes.float() - 16)
