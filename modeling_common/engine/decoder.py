"""The model and its cache, as the search strategies see them: tokens in, next-token logits out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..generation.prefix import keep_common_prefix
from ..generation.prompt import Prompt
from ..padded.cache import PADDING, DynamicCache, StaticCache, require_cache
from ..step.replay import Stepper
from .settings import Settings

if TYPE_CHECKING:
    from ..causal_lm import CausalLM

# A prefill chunk's most columns, and most tokens over all rows. They bound its working memory.
CPU_CHUNK, ACCELERATOR_CHUNK = (576, 4096), (4096, 16384)
FEWEST_CHUNK_COLUMNS = 32
FIRST_GROWTH = 1024  # new tokens that a growing cache has room for at first
SIZE_STEP = 256


class Decoder:
    """Checks up front everything that the steps will need, so that they run unchecked."""

    def __init__(
        self, model: "CausalLM", prompt: Prompt, settings: Settings, new_tokens: int, cache: StaticCache | None
    ) -> None:
        self.model, self.prompt, self.settings = model, prompt, settings
        self.lengths, self.columns = prompt.lengths, prompt.width  # the host's copy of the cache's
        self.last_column = prompt.width + new_tokens - 1  # the last new token is never fed
        self.threshold = None if model.config.rope_table else model.rope.threshold
        if model.rope.max_length is not None and max(self.lengths) + new_tokens - 1 > model.rope.max_length:
            raise ValueError(
                f"Dynamic rope is served only up to max_position_embeddings ({model.rope.max_length} tokens), "
                f"and {max(self.lengths)} prompt tokens with {new_tokens} new ones go past it."
            )
        self.rows = prompt.batch * (settings.num_beams if settings.num_beams > 1 else settings.num_return_sequences)
        self.stepper = Stepper(model, settings.compile)
        self.owns_cache = cache is None
        self.cache = self._make_cache() if cache is None else require_cache(cache)

    @contextmanager
    def running(self) -> Iterator[None]:
        model, cache = self.model, self.cache
        with cache.claimed(), self.stepper.compiling():
            cache.admit(model.config, self.rows, model.device, model.dtype, in_graph=False)
            may_grow = isinstance(cache, DynamicCache) and not self.stepper.is_compiled  # growing would compile again
            cache.reserve(
                _round_up(min(self.last_column, self.columns + FIRST_GROWTH)) if may_grow else self.last_column
            )
            if cache.filled_by not in (None, model.identity):
                cache.reset()
            cache.filled_by = model.identity
            self.stepper.bind(cache, self.rows)
            try:
                yield
            except FloatingPointError:
                cache.reset()  # nothing that isn't finite may stay in it
                raise
        self.stepper.keep(cache if self.owns_cache and not self.settings.return_dict_in_generate else None)

    def _make_cache(self) -> StaticCache:
        model, kept = self.model, self.stepper.kept.cache
        self.stepper.kept.cache = None
        is_static = self.stepper.is_compiled or self.settings.cache_implementation not in (None, "dynamic")
        if kept is not None and (kept.last_hidden.device, kept.last_hidden.dtype) == (model.device, model.dtype):
            may_grow = isinstance(kept, DynamicCache) and not is_static
            if len(kept.lengths) >= self.rows and (may_grow or kept.max_cache_len >= self.last_column):
                kept.reset()  # the weights may have been edited since
                return kept
        del kept  # before its replacement is allocated
        if not is_static:
            return DynamicCache()
        size = self.last_column
        if self.stepper.is_compiled:  # each size is compiled anew, so sizes double
            size = max(size, min(1 << (size - 1).bit_length(), model.config.max_position_embeddings))
        return StaticCache(model.config, max_cache_len=_round_up(size))

    def prefill(self) -> Tensor:
        """(batch, vocab) logits after the prompt."""
        return self._compute(self.prompt.tokens)

    def next_logits(self, sequences: Tensor) -> Tensor:
        """Feeds the last column of `sequences`."""
        # A finished row's pad id need not be in the vocabulary.
        return self.feed(sequences[:, -1:].clamp(max=self.model.config.vocab_size - 1))[:, 0]

    def feed(self, tokens: Tensor) -> Tensor:
        """(batch, width, vocab) logits, valid until the next call. `width` is 1, or within `room()`."""
        width, crosses_threshold = tokens.shape[1], self.threshold in self.lengths
        self.lengths, self.columns = [length + width for length in self.lengths], self.columns + width
        if self.columns > self.cache.max_cache_len:
            self.cache.reserve(self.columns)
            self.stepper.bind(self.cache, self.rows)
        if crosses_threshold:
            earlier = self.cache.tokens[: len(tokens), : self.columns - 1]
            return self._compute(torch.cat((earlier, tokens), dim=1))[:, None]
        return self.stepper.step(tokens)

    def room(self) -> int:
        """How many tokens can be fed at once, without passing the end or LongRoPE's threshold."""
        before_threshold = [self.threshold - n for n in self.lengths if self.threshold and n <= self.threshold]
        return min([self.last_column - self.columns, *before_threshold])

    def rewind(self, columns: int) -> None:
        """Takes back fed tokens that were not wanted after all."""
        if columns < self.columns:
            with self.cache.changing():
                self.cache.rewind(self.cache.columns - (self.columns - columns))
            self.lengths, self.columns = [length - (self.columns - columns) for length in self.lengths], columns

    def reorder(self, rows: list[int]) -> None:
        self.cache.reorder_cache(rows)
        self.lengths = [self.lengths[row] for row in rows]

    def _compute(self, tokens: Tensor) -> Tensor:
        """Brings the cache to hold exactly `tokens` (ids and PADDING), computing in chunks what it lacks."""
        long_rope = None
        if self.model.rope.threshold is not None:
            pinned_long = self.model.config.rope_table == "long"
            long_rope = tokens.new_tensor([n > self.threshold if self.threshold else pinned_long for n in self.lengths])
            long_rope = long_rope.bool()
        start = keep_common_prefix(self.cache, tokens, long_rope)
        most_columns, most_tokens = CPU_CHUNK if tokens.is_cpu else ACCELERATOR_CHUNK
        size = self.settings.prefill_chunk_size or min(
            most_columns, max(FEWEST_CHUNK_COLUMNS, most_tokens // len(tokens))
        )
        is_padded = min(self.lengths) < tokens.shape[1]
        for chunk in tokens[:, start:].split(size, dim=1):
            logits = self.model(
                input_ids=chunk.clamp(min=0),
                attention_mask=chunk != PADDING if is_padded else None,
                past_key_values=self.cache,
                logits_to_keep=1,
                rope_table=long_rope,
            ).logits
        return logits[:, 0]


def _round_up(columns: int) -> int:
    """Few distinct sizes, so that compiled code and recorded graphs fit later calls."""
    return -(-columns // SIZE_STEP) * SIZE_STEP
