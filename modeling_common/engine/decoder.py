"""Brings sequences' slots up to date with their tokens: prompts in chunks, LongRoPE's recomputation, and guesses."""

from typing import Protocol

import torch
from torch import Tensor

from ..step.feeds import Feed
from ..step.model import LanguageModel
from ..storage.buffers import CacheStorage
from .sequence import Sequence

# The most prompt tokens in a step, of one sequence and of all of them. They bound its working memory.
CPU_CHUNK, ACCELERATOR_CHUNK = (576, 4096), (4096, 16384)
SCORED_CHUNK = 256  # where every position's logits are computed


class Steps(Protocol):
    def run(self, feeds: list[Feed], ids: Tensor | None = None) -> list[Tensor]: ...


def chunk_limits(device: torch.device) -> tuple[int, int]:
    return CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK


class Decoder:
    """Its callers have checked that every sequence fits its slot, and that rope serves its length."""

    def __init__(
        self, model: LanguageModel, cache: CacheStorage, steps: Steps, limits: tuple[int, int] | None = None
    ) -> None:
        self.rope, self.pinned_table, self.cache, self.steps = model.rope, model.config.rope_table, cache, steps
        self.chunk_size, self.budget = limits or chunk_limits(model.device)

    def reusable(self, sequence: Sequence, prompt: list[int]) -> int:
        """How many of the prompt's tokens would not be computed again in this sequence's slot."""
        shared = sequence.shared_prefix(prompt)
        is_valid = self._keeps_table(sequence, len(prompt)) and self.cache.can_continue(sequence.slot, shared)
        return shared if is_valid else 0

    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        """(sequences, vocab), after as many steps as that takes."""
        while len(ready := [sequence.logits for sequence in sequences if sequence.logits is not None]) < len(sequences):
            self.advance(sequences)
        return torch.stack(ready)

    def advance(self, sequences: list[Sequence]) -> None:
        """One step: the next token of each sequence that is decoding, and chunks of the others, first come first."""
        plan, budget = [], self.budget
        for sequence in sequences:
            if sequence.logits is None and (feed := self._plan(sequence, budget)) is not None:
                plan.append((sequence, feed))
                budget -= 0 if feed.is_decoding else len(feed.tokens)
        if plan:
            for (sequence, feed), logits in zip(plan, self.steps.run([feed for _, feed in plan]), strict=True):
                self._take(sequence, feed, logits)

    def can_run_ahead(self, sequences: list[Sequence]) -> bool:
        return all(s.lookup is None and self._has_room(s, s.computed + s.unread + 1) for s in sequences)

    def run_ahead(self, sequences: list[Sequence], tokens: Tensor) -> Tensor:
        """Feeds each sequence a token that is still on the device. `Sequence.append` must be given it later."""
        feeds = [Feed(s.slot, s.computed + s.unread, [0], s.long_table, kept=1, is_decoding=True) for s in sequences]
        logits = self.steps.run(feeds, tokens[:, None])
        for sequence in sequences:
            sequence.unread += 1
        return torch.cat(logits)

    def _plan(self, sequence: Sequence, budget: int) -> Feed | None:
        length = len(sequence.tokens)
        if not self._keeps_table(sequence, length):  # none of its keys is valid any more
            sequence.computed, sequence.long_table = 0, not sequence.long_table
        if not self.cache.can_continue(sequence.slot, sequence.computed):  # its window's keys were trimmed away
            sequence.computed = 0
            if sequence.logprobs is not None:
                sequence.logprobs.chunks.clear()
        start, is_scored = sequence.computed, sequence.logprobs is not None
        if start == length - 1:
            guesses = sequence.lookup.guess(sequence.tokens) if sequence.lookup else []
            tokens = [sequence.tokens[-1], *(guesses if self._has_room(sequence, length + len(guesses)) else ())]
            return Feed(sequence.slot, start, tokens, sequence.long_table, kept=len(tokens), is_decoding=True)
        if budget <= 0:
            return None
        size = sequence.chunk_size or min(self.chunk_size, budget)
        tokens = sequence.tokens[start : start + (min(size, SCORED_CHUNK) if is_scored else size)]
        kept = len(tokens) if is_scored else int(start + len(tokens) == length)
        return Feed(sequence.slot, start, tokens, sequence.long_table, kept, is_decoding=False)

    def _take(self, sequence: Sequence, feed: Feed, logits: Tensor) -> None:
        if sequence.logprobs is not None and (following := sequence.tokens[feed.start + 1 : feed.end + 1]):
            sequence.logprobs.add(following, logits[: len(following)])
        if feed.is_decoding:
            sequence.logits, sequence.guesses = logits[0], list(zip(feed.tokens[1:], logits[1:], strict=True))
        elif feed.end == len(sequence.tokens):
            sequence.logits = logits[-1]
        sequence.computed = min(feed.end, len(sequence.tokens))

    def _keeps_table(self, sequence: Sequence, length: int) -> bool:
        return self.rope.takes_long_table(length, self.pinned_table) == sequence.long_table

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        fits = length <= min(sequence.limit, self.cache.capacity) and self._keeps_table(sequence, length)
        return fits and self.cache.fits_in_place(length - sequence.computed)


def require_rope_serves(model: LanguageModel, prompt_length: int, new_tokens: int) -> None:
    if not model.rope.serves(prompt_length + new_tokens - 1):
        raise ValueError(
            f"{model.rope.explain_limit()} {prompt_length} prompt tokens with {new_tokens} new ones go past it."
        )
