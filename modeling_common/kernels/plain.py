"""Which tensors a kernel can take in place of torch's operators."""

import torch
from torch import Tensor, nn

from ..support.torch_internals import is_transformed

PLAIN_TYPES = (Tensor, nn.Parameter)  # other libraries' quantised and distributed tensors are subclasses


def are_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether they are alike, and nothing would be lost: no gradient, autocast, function mode or subclass."""
    differentiating, device = torch.is_grad_enabled(), first.device
    for tensor in (first, *others):
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.dtype is not first.dtype
            or tensor.device != device
            or tensor.layout is not torch.strided
            or (differentiating and tensor.requires_grad)
        ):
            return False
    return not (torch.is_autocast_enabled("cuda" if first.is_cuda else "cpu") or is_transformed())
