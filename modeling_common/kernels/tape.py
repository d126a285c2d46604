"""What the recorders of a step share: kernel launches wait, until one of torch's operators may need their results."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..support.torch_internals import OperatorWatcher

aten = torch.ops.aten


class DeferringWatcher(OperatorWatcher):
    """Watches torch's operators on behalf of launches that wait. A residual add becomes one more launch."""

    def run_waiting(self) -> None:
        raise NotImplementedError

    def add(self, left: Tensor, right: Tensor) -> Tensor | None:
        """The sum of two contiguous tensors of one shape, or None if no kernel takes them."""
        raise NotImplementedError

    def run_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _touches_no_data(func):
            return func(*args, **kwargs)
        if func is aten.add.Tensor and not kwargs and _are_alike(*args) and (total := self.add(*args)) is not None:
            return total
        if _may_copy(func):  # under inference mode `reshape` arrives whole, and its parts tell whether it copies
            with self:
                return func.decompose(*args, **kwargs)
        self.run_waiting()
        return self.run_operator(func, args, kwargs)


@functools.cache
def _may_copy(func: Any) -> bool:
    return func.is_view and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _touches_no_data(func: Any) -> bool:
    return func.is_view and not _may_copy(func)


def _are_alike(left: Any, right: Any) -> bool:
    if not (isinstance(left, Tensor) and isinstance(right, Tensor) and left.dim() > 0 and left.shape == right.shape):
        return False
    return left.is_contiguous() and right.is_contiguous()  # a copy made in here would go unwatched
