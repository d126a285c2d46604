"""One forward's new tokens: everything about them that is worked out once and shared by the layers."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..backends.interface import Backend, Span
from ..rope.frequencies import validate_table
from ..rope.rotation import Rope
from ..support.value_checks import Checks
from .cache import OPAQUE, PADDING, Past, StaticCache
from .padding import Padding


class Chunk:
    """Model files use `rotate` and `observe`, and pass the chunk on to `attend`."""

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        padding: Padding | None,
        cache: StaticCache | None,
        past: Past | None,
        backend: Backend,
        checks: Checks,
    ) -> None:
        self.batch, self.tokens = shape
        self.padding, self.cache, self.past, self.backend, self.checks = padding, cache, past, backend, checks
        self.hidden_states: list[Tensor] | None = None  # lists, when the caller asks for them
        self.attentions: list[Tensor] | None = None
        self.long_rope: Tensor | None = None
        if padding is None:
            self.counts = torch.full((self.batch,), self.tokens, dtype=torch.int32, device=device)
            self.positions = torch.arange(self.tokens, device=device).expand(shape)
        else:
            self.counts, self.positions = padding.counts.int(), (padding.seen - 1).clamp(min=0)
        if past is not None:
            self.positions = self.positions + past.lengths[:, None]
        self.is_opaque: Tensor | None = None

    def set_positions(self, rope: Rope, position_ids: Tensor | None, table: str | Tensor | None) -> None:
        positions = self.positions
        if position_ids is not None:
            positions = position_ids.to(positions.device).expand_as(positions).contiguous()
            self.is_opaque = positions != self.positions
        if (max_length := rope.max_length) is not None:
            self.checks.require(
                lambda: self._reach(positions) <= max_length,
                lambda: f"Dynamic rope is served only up to max_position_embeddings ({max_length} tokens).",
            )
        long_table = None
        if rope.threshold is not None:
            self.long_rope = self._choose_table(rope.threshold, positions, table)
            long_table = self.to_model(self.long_rope[:, None].expand_as(positions))
        self.rotate = rope(self.to_model(positions), long_table)

    def _reach(self, positions: Tensor) -> Tensor:
        """(batch,): each row's length as rope counts it."""
        return (positions if self.padding is None else positions * self.padding.real).amax(1) + 1

    def _choose_table(self, threshold: int, positions: Tensor, table: str | Tensor | None) -> Tensor:
        if isinstance(table, Tensor):  # `generate` chooses for each row, from its whole prompt
            long = table
        elif table is None:
            long = self._reach(positions) > threshold
        else:
            validate_table(table)
            long = torch.full_like(self.counts, table == "long", dtype=torch.bool)
        if self.cache is None or self.past is None:
            return long
        held, is_empty = self.cache.long_rope[: self.batch], self.past.lengths == 0
        long = torch.where(self.counts > 0, long, held)
        self.checks.require(
            lambda: is_empty | (long == held),
            lambda: (
                f"A row crosses LongRoPE's threshold of {threshold} tokens, where its cached keys stop being valid. "
                'Reset the cache and feed the whole sequence, as generate does, or pin rope_table="short" or "long".'
            ),
        )
        return long

    def begin(self) -> None:
        """Called after the last check. From here on the cache is written to."""
        self.counts = self.checks.choose(self.counts, 0)
        ends = self.counts
        if self.cache is not None and self.past is not None:
            if self.past.has_odd_positions:
                self.cache.ignore_positions()
            if self.past.is_rewound:
                with self._changing(self.cache):
                    self.cache.rewind(self.checks.choose(self.past.columns, self.cache.columns))
            ends = self.cache.lengths[: self.batch] + self.counts
        self.span = Span(
            ends,
            bounds=(self.tokens,) * 2 if self.cache is None and self.padding is None else None,
            in_graph=self.checks.in_graph,
        )

    def commit(self, input_ids: Tensor | None, hidden: Tensor) -> None:
        if self.cache is None:
            return
        tokens = torch.full_like(self.positions, OPAQUE) if input_ids is None else input_ids.long()
        if self.is_opaque is not None:
            tokens = tokens.masked_fill(self.is_opaque, OPAQUE)
        if self.padding is not None:
            tokens = tokens.masked_fill(~self.padding.real, PADDING)
        with self._changing(self.cache):
            self.cache.commit(tokens, self.span.ends, self.long_rope, hidden[:, -1], self.checks)

    def _changing(self, cache: StaticCache) -> AbstractContextManager[None]:
        return nullcontext() if self.checks.in_graph else cache.changing()

    def to_model(self, x: Tensor) -> Tensor:
        return x if self.padding is None else self.padding.to_model(x)

    def to_columns(self, hidden: Tensor) -> Tensor:
        if self.padding is None:
            return hidden
        return self.padding.to_columns(hidden, 0 if self.cache is None else self.cache.last_hidden[: self.batch, None])

    def observe(self, hidden: Tensor) -> Tensor:
        """Notes a layer's input for `output_hidden_states`."""
        if self.hidden_states is not None:
            self.hidden_states.append(hidden if self.padding is None else self.padding.to_columns(hidden, 0))
        return hidden
