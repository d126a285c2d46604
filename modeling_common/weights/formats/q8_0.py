"""32 weights: a float16 scale, and a signed byte for each. weight = scale * code."""

import torch
from torch import Tensor

from .fields import read_float16, reciprocal_or_zero, write_float16


def expand(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 32], dim=1)
    return read_float16(scale) * codes.view(torch.int8)


def quantize(weights: Tensor) -> Tensor:
    scale = weights.abs().amax(1, keepdim=True) / 127
    scaled = weights * reciprocal_or_zero(scale)
    codes = scaled.trunc() + (2 * scaled.frac()).trunc()  # halves round away from zero, as in GGUF files
    return torch.cat([write_float16(scale), codes.to(torch.int8).view(torch.uint8)], dim=1)
