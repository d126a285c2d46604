"""Records a step on a CPU once and replays it, as a CUDA graph does on a GPU.

Consecutive kernel launches are replayed in one native call. The few torch operators between them are called again
with the tensors that they were recorded with.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import library, ops

aten = torch.ops.aten
READS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    """Runs `step` once while recording it. `replay()` then refills `output` from what its inputs hold by then."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        super().__init__()
        self._entries: list[list[bytes] | Callable[[], object]] = []
        self._pointed_into: list[tuple[Tensor | None, ...]] = []  # kept alive for the launches
        library.thread_state.recorder = self._record_launch
        try:
            with self:
                self.output = step()
        finally:
            library.thread_state.recorder = None
        self._calls = [
            functools.partial(library.run, b"".join(entry)) if isinstance(entry, list) else entry
            for entry in self._entries
        ]

    def replay(self) -> None:
        for call in self._calls:
            call()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def _record_launch(self, packed: bytes, tensors: tuple[Tensor | None, ...]) -> None:
        self._pointed_into.append(tensors)
        if self._entries and isinstance(self._entries[-1], list):
            self._entries[-1].append(packed)
        else:
            self._entries.append([packed])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.new_empty.default:
            return func(*args, **kwargs)
        if func is aten.add.Tensor and not kwargs and _is_residual(*args):
            return ops.add(*args)
        if func is not aten.index.Tensor and READS_THE_HOST.intersection(func.tags):
            raise RuntimeError(f"{func} depends on a tensor's values, so the step can't be recorded.")
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            self._entries.append(functools.partial(func, *args, **kwargs))
        elif isinstance(result, Tensor | tuple | list) and not _is_view(result, args):
            self._entries.append(functools.partial(_refill, result, func, args, kwargs))
        return result


def _is_residual(left: Any, right: Any) -> bool:
    return ops.serve(left, right) and left.dim() > 0 and left.shape == right.shape


def _is_view(result: Any, args: Any) -> bool:
    """Judged by address, since `reshape` and `to` copy only when they must."""
    first = result if isinstance(result, Tensor) else result[0]
    if not args or not isinstance(args[0], Tensor):
        return False
    return first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()


def _refill(recorded: Any, func: Any, args: Any, kwargs: Any) -> None:
    fresh = func(*args, **kwargs)
    if isinstance(recorded, Tensor):
        recorded.copy_(fresh)
    else:
        for old, new in zip(recorded, fresh, strict=True):
            old.copy_(new)
