"""Running inside a compiled, exported or recorded graph, where nothing may read a tensor or raise."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _ThreadState(threading.local):
    prechecked = False


_state = _ThreadState()


@contextmanager
def prechecked() -> Iterator[None]:
    """For `generate`'s recorded steps: it has checked up front all that a forward would."""
    _state.prechecked = True
    try:
        yield
    finally:
        _state.prechecked = False


class Checks:
    """One forward's conditions on tensor values. Outside a graph a failed one raises; inside, it clears `passed`."""

    def __init__(self, device: torch.device) -> None:
        compiling = torch.compiler.is_compiling()
        self.skipped = not compiling and (_state.prechecked or device.type == "meta")
        self.in_graph = (
            compiling
            or self.skipped
            or torch.jit.is_tracing()
            or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        )
        self.passed: Tensor | None = None

    def require(self, condition: Callable[[], Tensor], explain: Callable[[], str]) -> None:
        if self.skipped:
            return
        holds = condition().all()
        if self.in_graph:
            self.passed = holds if self.passed is None else self.passed & holds
        elif not holds:
            raise ValueError(explain())

    def choose(self, if_passed: Tensor, otherwise: Tensor | float) -> Tensor:
        return if_passed if self.passed is None else torch.where(self.passed, if_passed, otherwise)
