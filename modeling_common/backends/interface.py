"""What a backend is given, and what it promises."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class AttentionSpec:
    """The constants of one layer's attention."""

    layer: int
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)


class Span:
    """How many keys each row has, the new ones included. A row's last query is its last key."""

    def __init__(self, ends: Tensor, in_graph: bool, is_whole: bool = False) -> None:
        self.ends = ends  # (batch,) int32
        self.in_graph = in_graph
        self.is_whole = is_whole  # the queries are all the keys, in every row
        self._shared: dict[Any, Any] = {}

    def once(self, name: Any, make: Callable[[], Value]) -> Value:
        """Lets the layers of one forward share what the first of them worked out."""
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def positions(self, tokens: int) -> Tensor:
        """(batch, tokens): each query's slot. Padding gets slot 0 at least, so that its softmax is finite."""
        return (self.ends[:, None] - tokens + torch.arange(tokens, device=self.ends.device)).clamp(min=0)

    def bounds(self, tokens: int, slots: int) -> tuple[int, int]:
        """The shortest and longest row. A graph can't read them, and gets the widest bounds."""
        if self.is_whole:
            return tokens, tokens
        if self.in_graph:
            return 0, slots
        return self.once("bounds", lambda: (min(ends := self.ends.tolist()), max(ends)))

    def window_starts(self, window: int) -> Tensor:
        """(batch,) int32: the first slot that each row's last query sees."""
        return self.once(("starts", window), lambda: (self.ends - window).clamp(min=0))


@dataclass(frozen=True)
class Needs:
    """What a model asks of a backend."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    windows: frozenset[int | None]
    softcap: float | None


@dataclass(frozen=True)
class Backend:
    name: str
    # query and the result: (batch, tokens, heads, head_dim). keys and values: (batch, kv_heads, slots, head_dim).
    attend: Callable[[Tensor, Tensor, Tensor, Span, AttentionSpec], Tensor]
    obstacle: Callable[[Needs], str | None] | None = None  # why it can't serve a model, and what to do
    is_probed: bool = False  # someone else's kernel, compared with eager before it is trusted

    @property
    def is_flash(self) -> bool:
        return "flash" in self.name
