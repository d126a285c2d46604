"""Reads and writes the fields of blocks. Every tensor's first dimension counts blocks."""

import torch
from torch import Tensor


def read_float16(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16).float()


def write_float16(values: Tensor) -> Tensor:
    return values.half().view(torch.uint8)


def split_bits(field: Tensor, bits: int) -> Tensor:
    """(..., bytes) to (..., 8 // bits, bytes): first the lowest `bits` of every byte, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=field.device)
    return (field.unsqueeze(-2) >> shifts[:, None]) & (2**bits - 1)


def reciprocal_or_zero(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num(posinf=0, neginf=0)
