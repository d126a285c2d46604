"""256 weights of 6 bits, in 16 runs. weight = unit * multiple * (code - 32), with a signed multiple for each run."""

import torch
from torch import Tensor

from .fields import read_float16, split_bits


def expand(blocks: Tensor) -> Tensor:
    nibbles, high_bits, multiples, unit = blocks.split([128, 64, 16, 2], dim=1)
    low = split_bits(nibbles.unflatten(1, (2, 64)), 4).reshape(-1, 16, 16)
    high = split_bits(high_bits.unflatten(1, (2, 32)), 2).reshape(-1, 16, 16)
    scales = read_float16(unit) * multiples.view(torch.int8)
    return (scales[..., None] * ((low | high << 4).float() - 32)).flatten(1)
