"""`generate`'s padded batch as sequences in a cache. It checks up front all that the steps will need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from ..engine.decoder import Decoder, require_rope_serves
from ..engine.draft import Draft
from ..engine.sequence import Sequence
from ..engine.settings import Settings
from ..padded.cache import DynamicCache, StaticCache, require_cache
from ..padded.columns import PADDING
from ..step.inspection import Inspection, has_standard_call, has_standard_forward
from ..step.model import LanguageModel
from ..step.stepper import Stepper, warn_once
from .prompt import Prompt
from .through_forward import ThroughForward

FIRST_GROWTH = 1024  # new tokens that a growing cache has room for at first
SIZE_STEP = 256
MOST_OVERSIZE = 4  # the last call's cache is used again if it is at most this many times as large as need be


class Batch:
    def __init__(
        self,
        model: LanguageModel,
        prompt: Prompt,
        settings: Settings,
        new_tokens: int,
        cache: StaticCache | None,
        draft: Draft | None = None,
    ) -> None:
        self.model, self.prompt, self.settings, self.new_tokens, self.draft = model, prompt, settings, new_tokens, draft
        self.rows = prompt.batch * (settings.num_beams if settings.num_beams > 1 else settings.num_return_sequences)
        if settings.prompt_lookup_num_tokens and self.rows > 1:
            raise ValueError("prompt_lookup_num_tokens needs one prompt, one returned sequence and no beams.")
        require_rope_serves(model, max(map(len, prompt.tokens)), new_tokens)
        model.require_unchanged_windows()
        self.columns = self.fed_columns = prompt.width  # the last token to be appended may never be fed
        self.last_column = prompt.width + new_tokens - 1  # the last new token is never fed
        self.is_compiled = settings.compile or not has_standard_forward(model)  # a replaced forward usually is
        self.is_cache_seen = cache is not None or settings.return_dict_in_generate
        self.inspection, self.kept = Inspection(model), model.keeper.take()
        self.cache = self._make_cache() if cache is None else require_cache(cache)
        self.sequences: list[Sequence] = []
        self.stepper: Stepper | None = None  # one of these two takes the steps
        self.through_forward: ThroughForward | None = None

    @property
    def may_drop_rows(self) -> bool:
        """Other people's code expects the whole batch, and compiled code one number of rows."""
        return self.stepper is not None and not self.settings.compile

    @contextmanager
    def running(self, has_callbacks: bool) -> Iterator[None]:
        cache = self.cache
        with cache.claim.held("generate"):
            self._open_cache()
            self._choose_steps(has_callbacks)
            try:
                yield
            except FloatingPointError:
                self.sequences, cache.claim.owner = [], None
                self._reset_cache()  # nothing that isn't finite may stay in it
                raise
            finally:
                if self.sequences and self.is_cache_seen and not cache.is_torn:
                    self._hand_over()
        runs_ahead = self.stepper is not None and self.stepper.runs_ahead
        if not runs_ahead:
            self.kept.drop()  # a tape is quick to record again, and holds on to the cache
        self.kept.cache = cache if (runs_ahead or self.is_compiled) and not self.is_cache_seen else None
        self.model.keeper.put(self.kept)
        if self.draft is not None:
            self.draft.close(keeps_cache=self.is_cache_seen)

    def _make_cache(self) -> StaticCache:
        model, kept, self.kept.cache = self.model, self.kept.cache, None
        is_static = self.is_compiled or self.settings.cache_implementation not in (None, "dynamic")
        size = max(self.last_column, self.settings.max_cache_len or 0) if is_static else self.last_column
        if self.is_compiled:  # each size is compiled anew, so sizes double
            size = max(size, min(1 << (size - 1).bit_length(), model.config.max_position_embeddings))
        size, trims = _round_up(size), self._may_trim_windows()
        if isinstance(kept, StaticCache) and kept.suits(model.device, model.dtype) and kept.trim_windows == trims:
            may_grow = isinstance(kept, DynamicCache) and not is_static
            is_large_enough = len(kept.lengths) >= self.rows and (may_grow or kept.max_cache_len >= self.last_column)
            is_wasteful = len(kept.lengths) * kept.max_cache_len > MOST_OVERSIZE * self.rows * size
            if is_large_enough and not is_wasteful:
                kept.reset()  # the weights may have been edited since
                return kept
        del kept  # before its replacement is allocated
        if is_static:
            return StaticCache(model.config, max_cache_len=size, trim_windows=trims)
        return DynamicCache(trim_windows=trims)

    def _may_trim_windows(self) -> bool:
        """Not if the caller or a hook on the model sees the cache. A compiled forward would copy the windows."""
        model = self.model
        if self.is_cache_seen or not has_standard_call(model) or (self.is_compiled and not self.inspection.is_plain):
            return False
        return any(model.config.layer_windows) and model.may_trim_windows()

    def _reset_cache(self) -> None:
        with self.cache.claim.lent():
            self.cache.reset()

    def _open_cache(self) -> None:
        """Each row keeps the prefix that its prompt shares with what the cache holds, whatever the padding was."""
        model, cache = self.model, self.cache
        if cache.is_torn:  # whatever an interruption spoiled can be computed again
            self._reset_cache()
        cache.admit(model.config, self.rows, model.device, model.dtype, in_graph=False)
        may_grow = isinstance(cache, DynamicCache) and not self.is_compiled  # growing would compile again
        cache.reserve(_round_up(min(self.last_column, self.columns + FIRST_GROWTH)) if may_grow else self.last_column)
        if cache.filled_by not in (None, model.identity) or self.prompt.embeddings is not None:  # nothing to compare
            self._reset_cache()
        cache.filled_by = model.identity
        self.sequences = cache.to_sequences(cache.read_rows()[: self.prompt.batch])
        for sequence, tokens in zip(self.sequences, self.prompt.tokens, strict=True):
            sequence.start(tokens, self.new_tokens, self.settings)
        cache.write_rows([[]], self.sequences[:1])  # from here on the sequences know what the slots hold

    def _choose_steps(self, has_callbacks: bool) -> None:
        model, cache, settings, inspection = self.model, self.cache, self.settings, self.inspection
        warn_once(model, inspection, stacklevel=6)
        has_embeddings = self.prompt.embeddings is not None  # only `forward` takes those
        if inspection.is_plain and not (has_embeddings and self._may_change_table()):
            if has_embeddings:
                self._through_forward(compiles=False)[1].next_logits(self.sequences)
            recordings = None if settings.disable_compile else self.kept
            self.stepper = Stepper(model, cache, inspection, recordings, settings.compile, has_callbacks)
            self.decoder = Decoder(model, cache, self.stepper, draft=self.draft)
            cache.claim.owner = self
            return
        compiles = settings.compile and not inspection.is_intercepted  # compiled code would miss a later hook
        self.through_forward, self.decoder = self._through_forward(compiles)

    def _may_change_table(self) -> bool:
        """Whether a LongRoPE row may cross its threshold, and need its prompt again."""
        lengths = min(map(len, self.prompt.tokens)), self.last_column
        first, last = (self.model.rope.takes_long_table(length, self.model.config.rope_table) for length in lengths)
        return bool(first != last)

    def _through_forward(self, compiles: bool) -> tuple[ThroughForward, Decoder]:
        model, cache = self.model, self.cache
        steps = ThroughForward(model, cache, self.prompt, self.sequences, self.settings.prefill_chunk_size, compiles)
        for sequence in self.sequences:
            sequence.chunk_size = None
        return steps, Decoder(model, cache, steps, (self.last_column, self.last_column * self.rows), self.draft)

    def _hand_over(self) -> None:
        """Leaves the cache as a forward would have. If the prompts were interrupted, it holds the columns before."""
        if self.stepper is not None and self.columns == self.prompt.width:
            for sequence, row in zip(self.sequences, self._rows(), strict=True):
                real = [column for column, token in enumerate(row) if token != PADDING]
                self.fed_columns = min([self.fed_columns, *real[sequence.computed :]])
        self.publish()
        self.cache.erase_past_ends()

    def publish(self) -> None:
        """Writes the cache's record of columns, after computing the tokens that finished rows were filled with."""
        model, cache = self.model, self.cache
        if self.through_forward is not None:
            self.through_forward.keep_columns(self.fed_columns)
            return
        rows = self._rows()
        fed = [  # copies, since the steps may go on
            Sequence(sequence.slot, [t for t in row if t != PADDING], sequence.computed, sequence.long_table)
            for sequence, row in zip(self.sequences, rows, strict=True)
        ]
        with cache.changing():
            if behind := [sequence for sequence in fed if sequence.computed < len(sequence.tokens)]:
                Decoder(model, cache, Stepper(model, cache, self.inspection)).next_logits(behind)
            cache.write_rows(rows, fed)

    def _rows(self) -> list[list[int]]:
        rows = self.prompt.by_column([sequence.tokens for sequence in self.sequences])
        return [row[: self.fed_columns] for row in rows]

    def append(self, tokens: list[int]) -> None:
        self.fed_columns, self.columns = self.columns, self.columns + 1
        for sequence, token in zip(self.sequences, tokens, strict=True):
            sequence.append(min(token, self.model.config.vocab_size - 1))  # a pad id need not be in the vocabulary

    def next_logits(self, rows: list[int] | None = None) -> Tensor:
        """(rows, vocab), after the tokens so far."""
        if self.columns > self.cache.max_cache_len:
            self.cache.reserve(self.columns)
        logits = self.decoder.next_logits(self.sequences if rows is None else [self.sequences[row] for row in rows])
        self.fed_columns = self.columns
        return logits

    def reorder(self, rows: list[int]) -> None:
        """Row i becomes what row `rows[i]` was."""
        old = list(self.sequences)
        with self.cache.changing():
            self.cache.copy_slots(rows, max(sequence.computed for sequence in old))
            self.sequences[:] = [replace(old[row], slot=i, tokens=list(old[row].tokens)) for i, row in enumerate(rows)]


def _round_up(columns: int) -> int:
    """Few distinct sizes, so that compiled code and recorded graphs fit later calls."""
    return -(-columns // SIZE_STEP) * SIZE_STEP
