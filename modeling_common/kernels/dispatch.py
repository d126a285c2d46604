"""Decides, call by call, whether one of this project's kernels may stand in for torch's operators."""

from typing import Protocol

import torch
from torch import Tensor, nn

from ..support.torch_internals import is_transformed
from .cpu import library, ops
from .cpu.ops import ACTIVATIONS, is_traced

__all__ = ["ACTIVATIONS", "PLAIN_TYPES", "Kernels", "is_traced", "kernels_for"]

PLAIN_TYPES = (Tensor, nn.Parameter)  # other libraries' quantised and distributed tensors are subclasses


class Kernels(Protocol):
    """The operations between the attention calls of a step. `cpu/ops.py` documents each."""

    QUANTIZED_FORMATS: tuple[str, ...]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def quantized_linear(
        self, x: Tensor, blocks: Tensor, format_name: str, outputs: int, bias: Tensor | None
    ) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor: ...

    def gate(self, gates: Tensor, values: Tensor, activation: str) -> Tensor: ...

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor: ...

    def store(
        self,
        key: Tensor,
        value: Tensor,
        keys: Tensor,
        values: Tensor,
        ends: Tensor,
        slots: Tensor | None,
        counts: Tensor | None,
    ) -> None: ...


def kernels_for(first: Tensor, *others: Tensor | None) -> Kernels | None:
    """The kernels that take these tensors with nothing lost: no gradient, autocast or tensor subclass."""
    if not first.is_cpu or not library.AVAILABLE or first.dtype not in library.DTYPES:
        return None
    differentiating = torch.is_grad_enabled()
    for tensor in (first, *others):
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.dtype is not first.dtype
            or not tensor.is_cpu
            or tensor.layout is not torch.strided
            or (differentiating and tensor.requires_grad)
        ):
            return None
    return None if torch.is_autocast_enabled("cpu") or is_transformed() else ops
