"""Steps through the model's `forward`, with the whole padded batch, for when other people's code takes part."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.decoder import chunk_limits
from ..engine.sequence import Sequence
from ..padded.cache import StaticCache
from ..padded.columns import PADDING
from ..step.feeds import Feed
from ..step.inspection import ChangeDetector, Inspection
from ..step.model import LanguageModel
from ..step.stepper import compiled
from ..support import torch_internals
from ..support.transfer import to_device
from .prompt import Prompt

FEWEST_CHUNK_COLUMNS = 32


class ThroughForward:
    """Each run must be given every row, with all that it lacks: the chunks are cut here, by column."""

    def __init__(
        self,
        model: LanguageModel,
        cache: StaticCache,
        prompt: Prompt,
        sequences: list[Sequence],
        chunk_size: int | None,
        compiles: bool,
    ) -> None:
        self.model, self.cache, self.prompt = model, cache, prompt
        self.sequences, self.chunk_size = sequences, chunk_size
        self.decode: Callable[..., Any] = model
        if compiles:
            self.decode = functools.partial(compiled(type(model).__call__), model)
        self.columns: int | None = None  # in the cache's record, once this has written it
        self.guessed_with: ChangeDetector | None = None  # if the last step checked guesses

    def follow(self) -> bool:
        """Calling the model follows every change by itself. Only guesses that it has checked already can be stale."""
        return self.guessed_with is not None and self.guessed_with.has_changed()

    def run(self, feeds: list[Feed], ids: Tensor | None = None) -> list[Tensor]:
        device = self.model.device
        rows = self.prompt.by_column([self.sequences[feed.slot].tokens[: feed.start] + feed.tokens for feed in feeds])
        first = min(_column_of_last(len(feed.tokens), row) for feed, row in zip(feeds, rows, strict=True))
        lengths = (first - row[:first].count(PADDING) for row in rows)
        if self.cache.windows is not None and not all(map(self.cache.can_continue, range(len(rows)), lengths)):
            first = 0  # one row takes the others further back than their windows reach
        if self.columns is None:
            self.cache.write_rows([row[:first] for row in rows], self.sequences)
        self.keep_columns(first)
        self.columns = len(rows[0])
        tokens = to_device([row[first:] for row in rows], device)
        with torch_internals.more_recompiles(), self.cache.claim.lent():
            if first >= self.prompt.width and all(feed.is_decoding for feed in feeds):
                logits = self.decode(input_ids=tokens, past_key_values=self.cache, return_dict=True).logits.clone()
                if logits.shape[1] == 1:
                    self.guessed_with = None
                elif self.guessed_with is None or self.follow():
                    self.guessed_with = ChangeDetector(self.model, Inspection(self.model))
                return list(logits)

            most_columns, most_tokens = chunk_limits(device)
            size = self.chunk_size or min(most_columns, max(FEWEST_CHUNK_COLUMNS, most_tokens // len(rows)))
            is_padded = any(PADDING in row for row in self.prompt.rows)
            tables = to_device([feed.long_table for feed in feeds], device, torch.bool)
            for start, chunk in zip(itertools.count(first, size), tokens.split(size, dim=1), strict=False):
                logits = self.model(
                    **self._inputs(chunk.clamp(min=0), start),
                    attention_mask=chunk != PADDING if is_padded else None,
                    past_key_values=self.cache,
                    logits_to_keep=1,
                    return_dict=True,
                    rope_table=None if self.model.rope.threshold is None else tables,
                ).logits
        return list(logits.clone())  # torch's own CUDA graphs overwrite their results

    def _inputs(self, ids: Tensor, start: int) -> dict[str, Tensor]:
        """For a chunk that begins at column `start`."""
        if self.prompt.embeddings is None or start >= self.prompt.width:
            return {"input_ids": ids}
        given = self.prompt.embeddings[:, start : start + ids.shape[1]]
        given = given.repeat_interleave(len(ids) // self.prompt.batch, dim=0)
        if (later := ids[:, given.shape[1] :]).numel():  # a LongRoPE row is being computed again
            given = torch.cat((given, self.model.model.embed_tokens(later)), dim=1)
        return {"inputs_embeds": given}

    def keep_columns(self, count: int) -> None:
        """`forward` keeps the cache's record, which may say more than the ids do, so that is only ever cut short."""
        if self.columns is not None and count < self.columns:
            self.cache.read_lengths()
            with self.cache.changing():
                self.cache.rewind(self.cache.columns.clamp(max=count))


def _column_of_last(count: int, row: list[int]) -> int:
    """Where the row's last `count` real tokens begin."""
    column = len(row)
    while count:
        column -= 1
        count -= row[column] != PADDING
    return column
