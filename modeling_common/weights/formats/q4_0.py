"""32 weights: a float16 scale, and 4 bits for each. weight = scale * (code - 8)."""

import torch
from torch import Tensor

from .fields import read_float16, reciprocal_or_zero, split_bits, write_float16


def expand(blocks: Tensor) -> Tensor:
    scale, nibbles = blocks.split([2, 16], dim=1)
    return read_float16(scale) * (split_bits(nibbles, 4).flatten(1).float() - 8)


def quantize(weights: Tensor) -> Tensor:
    # The codes reach -8 but only +7, so the scale takes the sign that sends the largest weight to -8.
    scale = weights.gather(1, weights.abs().argmax(1, keepdim=True)) / -8
    codes = (weights * reciprocal_or_zero(scale) + 8.5).clamp(max=15).to(torch.uint8)
    return torch.cat([write_float16(scale), codes[:, :16] | codes[:, 16:] << 4], dim=1)
