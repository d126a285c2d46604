"""256 weights of 4 bits, in 8 runs. weight = scale * code - minimum, with a scale and a minimum for each run."""

import torch
from torch import Tensor

from .fields import read_float16, split_bits


def expand(blocks: Tensor) -> Tensor:
    header, nibbles = blocks.split([16, 128], dim=1)
    return apply_header(header, read_nibbles(nibbles))


def read_nibbles(nibbles: Tensor) -> Tensor:
    """(blocks, 8, 32). Each 32 bytes hold two runs."""
    return split_bits(nibbles.unflatten(1, (4, 32)), 4).flatten(1, 2)


def apply_header(header: Tensor, codes: Tensor) -> Tensor:
    """The scales and the minimums are 6-bit multiples of two float16 units."""
    units, early, late = header.split([4, 8, 4], dim=1)
    early = early.unflatten(1, (2, 4))  # runs 0 to 3, with the two high bits of runs 4 to 7 on top
    multiples = torch.cat([early & 63, split_bits(late, 4) | early >> 6 << 4], dim=2)
    scales, minimums = (read_float16(units)[:, :, None] * multiples)[..., None].unbind(1)
    return (scales * codes - minimums).flatten(1)
