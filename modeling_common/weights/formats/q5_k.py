"""q4_K with a fifth bit for each weight."""

from torch import Tensor

from .fields import split_bits
from .q4_k import apply_header, read_nibbles


def expand(blocks: Tensor) -> Tensor:
    header, high_bits, nibbles = blocks.split([16, 32, 128], dim=1)
    return apply_header(header, read_nibbles(nibbles) | split_bits(high_bits, 1) << 4)
