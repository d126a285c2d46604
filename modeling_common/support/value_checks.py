"""Checks on tensors' values that also work inside a compiled or exported graph, where nothing may raise."""

from collections.abc import Callable

import torch
from torch import Tensor


class Checks:
    """One call's conditions. Outside a graph a failed one raises; inside, it clears `passed`."""

    def __init__(self, device: torch.device) -> None:
        compiling = torch.compiler.is_compiling()
        self.skipped = not compiling and device.type == "meta"  # there are no values
        self.in_graph = (
            compiling
            or self.skipped
            or torch.jit.is_tracing()
            or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        )
        self.passed: Tensor | None = None

    def require(self, condition: Callable[[], Tensor], explain: Callable[[], str] = str) -> None:
        if self.skipped:
            return
        holds = condition().all()
        if self.in_graph:
            self.passed = holds if self.passed is None else self.passed & holds
        elif not holds:
            raise ValueError(explain())

    def choose(self, if_passed: Tensor, otherwise: Tensor | float) -> Tensor:
        return if_passed if self.passed is None else torch.where(self.passed, if_passed, otherwise)

    def update(self, buffer: Tensor, new: Tensor) -> None:
        """Writes to `buffer`, unless a check has failed."""
        buffer.copy_(self.choose(new, buffer))
