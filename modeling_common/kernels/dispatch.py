"""Decides, call by call, whether one of this project's kernels may stand in for torch's operators."""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from ..support.torch_internals import is_transformed
from .cpu import library, ops
from .cpu.ops import ACTIVATIONS
from .gpu import card

if TYPE_CHECKING:
    from .gpu.fusion import Fuser

__all__ = ["ACTIVATIONS", "PLAIN_TYPES", "Kernels", "gpu_kernels_for", "is_traced", "kernels_for"]

PLAIN_TYPES = (Tensor, nn.Parameter)  # other libraries' quantised and distributed tensors are subclasses


class Kernels(Protocol):
    """The operations between the attention calls of a step. `cpu/ops.py` documents each."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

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
    if _fuser() is not None:
        return gpu_kernels_for(first, *others)
    is_native = first.is_cpu and library.AVAILABLE and first.dtype in library.DTYPES
    return ops if is_native and _loses_nothing(first, *others) else None


def gpu_kernels_for(first: Tensor, *others: Tensor | None) -> "Fuser | None":
    """The same, outside a recorded step too. That is worth it for quantised weights, which torch must expand."""
    if (fuser := _fuser()) is None:
        if not first.is_cuda or is_traced() or card.obstacle(first.device):
            return None
        from .gpu.fusion import Fuser

        fuser = Fuser(card.card_of(first.device))
    is_taken = first.device == fuser.card.device and first.dtype in fuser.card.dtypes and first.numel() > 0
    return fuser if is_taken and _loses_nothing(first, *others) else None


def _loses_nothing(first: Tensor, *others: Tensor | None) -> bool:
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


def _fuser() -> "Fuser | None":
    return None if torch.compiler.is_compiling() else card.thread_state.fuser
