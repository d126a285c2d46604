"""From logits to a token, in transformers' order: penalties, the caller's processors, temperature, cut-offs, draw."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..generation.prompt import Prompt
from ..padded.cache import PADDING
from .settings import Settings

Processor = Callable[[Tensor, Tensor], Tensor]


class LogitsProcessor:
    """An optional base class: any callable from (input_ids, scores) to scores will do."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        raise NotImplementedError


class LogitsProcessorList(list[Processor]):
    def __call__(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


def set_seed(seed: int) -> None:
    """Seeds Python, NumPy and torch."""
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class Sampler:
    def __init__(self, settings: Settings, prompt: Prompt, processors: Iterable[Processor], vocab_size: int) -> None:
        self.settings, self.prompt, self.processors = settings, prompt, LogitsProcessorList(processors)
        device = prompt.ids.device
        self.generator = None if settings.seed is None else torch.Generator(device).manual_seed(settings.seed)
        self.eos = prompt.ids.new_tensor([token for token in settings.eos_token_id if 0 <= token < vocab_size])
        self.min_length = (
            settings.min_length if settings.min_new_tokens is None else prompt.width + settings.min_new_tokens
        )
        self.fewest_kept = 1 if settings.num_beams == 1 else max(2, 1 + len(settings.eos_token_id))

    def choose(self, sequences: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each row's token, its best score, and the final scores if they were asked for. It may change `scores`."""
        scores = self.adjust(sequences, scores)
        if not self.settings.do_sample:
            best, tokens = scores.max(-1)
            return tokens, best, scores
        kept, ids = self.shortlist(scores)
        picks = self.race(kept).argmax(-1, keepdim=True)
        tokens = (picks if ids is None else ids.gather(1, picks))[:, 0]
        return tokens, scores.amax(-1), spread(kept, ids, scores) if self.settings.output_scores else None

    def adjust(self, sequences: Tensor, scores: Tensor) -> Tensor:
        settings = self.settings
        if settings.repetition_penalty != 1:
            penalised = torch.where(
                scores < 0, scores * settings.repetition_penalty, scores / settings.repetition_penalty
            )
            scores = torch.where(_marked(self.prompt.history(sequences), scores), penalised, scores)
        if 0 < settings.no_repeat_ngram_size <= sequences.shape[1]:
            repeats = _would_repeat(self.prompt.history(sequences), settings.no_repeat_ngram_size)
            scores = scores.masked_fill(_marked(repeats, scores), -torch.inf)
        if sequences.shape[1] < self.min_length:
            scores.index_fill_(1, self.eos, -torch.inf)
        return self.processors(sequences, scores)

    def shortlist(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores that may be drawn, after temperature, and their token ids (None: all of them, in order)."""
        settings, ids = self.settings, None
        top_k = min(max(settings.top_k, self.fewest_kept), scores.shape[1]) if settings.top_k else None
        if top_k is not None or settings.top_p < 1 or settings.min_p > 0:
            scores, ids = _best_first(scores, top_k)
        scores = scores / settings.temperature
        if ids is not None:
            weights = scores.softmax(-1)
            dropped = weights < settings.min_p * weights[:, :1]
            if settings.top_p < 1:
                dropped |= weights.cumsum(-1) - weights >= settings.top_p
            dropped[:, : self.fewest_kept] = False
            scores = scores.masked_fill(dropped, -torch.inf)
        return scores, ids

    def race(self, scores: Tensor) -> Tensor:
        """Adds Gumbel noise, after which the highest entries are a draw from softmax(scores) without replacement."""
        waits = torch.empty_like(scores).exponential_(generator=self.generator)
        return scores - waits.clamp(min=torch.finfo(waits.dtype).tiny).log()


def spread(kept: Tensor, ids: Tensor | None, like: Tensor) -> Tensor:
    """A shortlist as scores over the whole vocabulary."""
    return kept if ids is None else torch.full_like(like, -torch.inf).scatter(1, ids, kept)


def _best_first(scores: Tensor, top_k: int | None) -> tuple[Tensor, Tensor]:
    """Sorted scores and ids, with everything below the k-th at -inf. Ties with it stay."""
    if top_k is None:
        return scores.sort(-1, descending=True)
    # A CPU takes long to sort a vocabulary, and looks whether a few spare places held all the ties. A GPU just sorts.
    best, ids = scores.topk(min(2 * top_k + 16, scores.shape[1])) if scores.is_cpu else (scores, scores)
    if not scores.is_cpu or ((best[:, -1] == best[:, top_k - 1]) & best[:, -1].isfinite()).any():
        best, ids = scores.sort(-1, descending=True)
    return best.masked_fill(best < best[:, top_k - 1 : top_k], -torch.inf), ids


def _marked(ids: Tensor, scores: Tensor) -> Tensor:
    """(batch, vocab) booleans, set at `ids`. PADDING marks nothing."""
    marks = F.pad(torch.zeros_like(scores, dtype=torch.bool), (-PADDING, 0))
    return marks.scatter(1, ids.clamp(max=scores.shape[1] - 1) - PADDING, True)[:, -PADDING:]


def _would_repeat(history: Tensor, size: int) -> Tensor:
    """The last token of each n-gram whose start the row now ends with, and PADDING for the other n-grams."""
    ngrams = history.unfold(1, size, 1)  # (batch, count, size)
    starts_alike = (ngrams[:, :, :-1] == history[:, None, history.shape[1] - size + 1 :]).all(-1)
    return torch.where(starts_alike, ngrams[:, :, -1], PADDING)
