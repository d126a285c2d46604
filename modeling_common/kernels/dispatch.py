"""Decides, call by call, whether one of this project's kernels may stand in for torch's operators."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..support.torch_internals import is_transformed
from .cpu import library, ops
from .cpu.ops import ACTIVATIONS
from .gpu import card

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


def is_traced() -> bool:
    """Whether something other than our own recorders is watching operators, and would miss a raw launch."""
    return ops.is_traced() and _fuser() is None


def kernels_for(first: Tensor, *others: Tensor | None) -> Kernels | None:
    """The kernels that take these tensors with nothing lost: no gradient, autocast or tensor subclass.

    A GPU's serve only a step that is being recorded. Launched one by one from Python, they would save no time.
    """
    kernels: Kernels
    if (fuser := _fuser()) is not None:
        if first.device != fuser.card.device or first.dtype not in fuser.card.dtypes or not first.numel():
            return None
        kernels = fuser
    elif first.is_cpu and library.AVAILABLE and first.dtype in library.DTYPES:
        kernels = ops
    else:
        return None
    return kernels if loses_nothing(first, *others) else None


def loses_nothing(first: Tensor, *others: Tensor | None) -> bool:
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


def _fuser() -> Any:
    return None if torch.compiler.is_compiling() else card.thread_state.fuser
