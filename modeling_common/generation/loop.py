"""Greedy and sampled decoding of a padded batch."""

from typing import Any

import torch
from torch import Tensor

from ..engine.sampling import Sampler, require_token
from ..engine.settings import Settings
from ..engine.stopping import Stopper
from ..support.transfer import to_device
from .batch import Batch

GRAPH_STEPS_PER_READ = 8  # reading tokens makes the host wait for the GPU, so a few steps may be wasted instead


class Trace:
    """Each step's scores and logits, if the caller asked for them."""

    def __init__(self, settings: Settings) -> None:
        wanted = settings.return_dict_in_generate
        self.scores: tuple[Tensor | None, ...] | None = () if wanted and settings.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if wanted and settings.output_logits else None

    def add(self, logits: Tensor, scores: Tensor | None) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits.float(),)


def first_logits(batch: Batch) -> Tensor:
    """Gives each prompt a row for each of its beams or answers, and returns the logits of all those rows."""
    if batch.rows == batch.prompt.batch:
        return batch.next_logits()
    origins = [row * batch.prompt.batch // batch.rows for row in range(batch.rows)]
    if batch.through_forward is not None:  # other people's code, such as peft's adapter_names, counts on every row
        batch.reorder(origins)
        return batch.next_logits()
    logits = batch.next_logits()[origins]
    batch.reorder(origins)
    return logits


class Loop:
    def __init__(self, batch: Batch, sampler: Sampler, stopper: Stopper, streamer: Any) -> None:
        self.batch, self.sampler, self.stopper, self.streamer = batch, sampler, stopper, streamer
        self.trace, self.fill_token = Trace(batch.settings), batch.settings.fill_token
        is_traced = self.trace.scores is not None or self.trace.logits is not None
        # A finished row is computed only if the result shows: in the scores or, with no fill token, in the output.
        self.drops_rows = batch.may_drop_rows and self.fill_token is not None and not is_traced
        is_observed = streamer is not None or stopper.criteria or sampler.processors or is_traced
        self.runs_ahead = batch.stepper is not None and batch.stepper.runs_ahead and not is_observed
        self.runs_ahead &= batch.model.ranks.size == 1  # ranks must take the same steps, and only one may be streaming
        self.going = self.computed = list(range(batch.rows))
        self.computed_index: Tensor | None = None  # `computed` on the device, once that is not every row
        self.ids = batch.prompt.ids.repeat_interleave(batch.rows // batch.prompt.batch, dim=0)

    def run(self) -> dict[str, Any]:
        batch = self.batch
        logits = first_logits(batch)
        if batch.draft is not None:
            for row, sequence in enumerate(batch.sequences):
                batch.draft.start(sequence.slot, self.sampler.for_guesses(row, sequence.prompt_length))
        while True:
            tokens = self._choose(logits)
            if self._may_run_ahead():
                tokens = tokens.clamp(0, batch.model.config.vocab_size - 1)  # `_read` will report any other
                logits = batch.decoder.run_ahead([batch.sequences[row] for row in self.computed], tokens)
                continue
            self._read()
            if not self.going or batch.columns > batch.last_column:
                return {"sequences": self.ids, "scores": self.trace.scores, "logits": self.trace.logits}
            logits = batch.next_logits(self.computed)

    def _choose(self, logits: Tensor) -> Tensor:
        """Adds a column to `ids`, and returns the tokens of the rows that are computed."""
        tokens, scores = self.sampler.choose(self.ids, logits, self.computed_index)
        self.trace.add(logits, scores)
        column = tokens
        if self.computed_index is not None and self.fill_token is not None:
            column = tokens.new_full((len(self.ids),), self.fill_token).index_copy_(0, self.computed_index, tokens)
        self.ids = torch.cat((self.ids, column[:, None]), dim=1)
        return tokens

    def _may_run_ahead(self) -> bool:
        batch, columns = self.batch, self.batch.prompt.unnamed + self.ids.shape[1]
        if not self.runs_ahead or columns - batch.columns >= GRAPH_STEPS_PER_READ:
            return False
        fits = columns <= batch.cache.max_cache_len
        return fits and batch.decoder.can_run_ahead([batch.sequences[row] for row in self.computed])

    def _read(self) -> None:
        """Reads the new columns from the device, all at once, and finds the rows that they end."""
        batch, before = self.batch, self.batch.columns
        first = before - batch.prompt.unnamed
        columns, is_edited = self.ids[:, first:].T.tolist(), False
        for column in columns:
            for row in self.going:
                require_token(column[row], batch.model.config.vocab_size)
            for row in set(range(batch.rows)).difference(self.going):
                token = max(column[row], 0) if self.fill_token is None else self.fill_token
                column[row], is_edited = token, is_edited or token != column[row]
                if self.fill_token is not None:
                    batch.sequences[row].unread = 0  # what it was fed ahead was not the fill token
            batch.append(column)
            self.going = [row for row in self.going if not self.stopper.is_ended(batch.sequences[row].tokens)]
            if not self.going:
                break
        read = columns[: batch.columns - before]
        if is_edited or len(read) < len(columns):
            self.ids = torch.cat((self.ids[:, :first], to_device(read, self.ids.device).T), dim=1)

        if self.streamer is not None:
            self.streamer.put(torch.tensor(read[-1], device="cpu"))
        is_stopped = self.stopper.ask_criteria(self.ids, self.trace.scores)
        self.going = [row for row in self.going if not is_stopped[row]]
        if self.drops_rows and self.going != self.computed:
            self.computed, self.computed_index = self.going, to_device(self.going, self.ids.device)
