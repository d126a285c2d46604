"""What a row's own tokens do to its next scores: biases, penalties for repeating, and bans."""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..step.model import LanguageModel
from ..support.transfer import to_device
from .settings import Settings

NO_TOKEN, ANY_TOKEN = -1, -2
# A larger factor, divisor or bias would choose the same tokens, and the product of three still fits float32.
LARGEST = 1e12


class Penalties:
    """Applied in transformers' order. They keep no state, so rows may be dropped or reordered between calls."""

    def __init__(
        self, settings: Settings, model: LanguageModel, prompt_length: int, history: Callable[[Tensor], Tensor]
    ) -> None:
        """`history` turns the ids that processors see into each row's own tokens, led by NO_TOKEN if it is short."""
        self.settings, self.prompt_length, self.history = settings, prompt_length, history
        vocab_size, device = model.config.vocab_size, model.device

        def known(tokens: Iterable[int]) -> Tensor:
            return to_device([token for token in tokens if 0 <= token < vocab_size], device)

        self.eos, self.suppressed = known(settings.eos_token_id), known(settings.suppress_tokens)
        self.suppressed_at_first = known(settings.begin_suppress_tokens)
        self.min_length = (
            settings.min_length if settings.min_new_tokens is None else prompt_length + settings.min_new_tokens
        )
        if (settings.forced_bos_token_id or 0) >= vocab_size:
            raise ValueError(f"forced_bos_token_id is out of range for a vocab_size of {vocab_size}.")
        ends = [(token,) for token in settings.eos_token_id]  # as in transformers, these can't be bad words
        bans = [(words, -math.inf) for words in settings.bad_words_ids if words not in ends]
        biases = {"sequence_bias": list(dict(settings.sequence_bias).items()), "bad_words_ids": bans}
        self.biases = [Bias(name, pairs, vocab_size, device) for name, pairs in biases.items() if pairs]
        self.reads_history = bool(self.biases or settings.repetition_penalty != 1 or settings.no_repeat_ngram_size)
        self.counts_tokens = bool(settings.presence_penalty or settings.frequency_penalty)

    def are_idle(self, length: int) -> bool:
        """Whether `apply` would change nothing, for a row of this length."""
        is_edited = self.settings.remove_invalid_values or self.settings.forced_bos_token_id is not None
        return not (is_edited or self.reads_history or self.counts_tokens or self._banned(length))

    def apply(self, ids: Tensor, scores: Tensor, rows: Tensor | slice) -> Tensor:
        """`scores` are those of these rows of `ids`. It may change them."""
        settings = self.settings
        if self.reads_history:
            history = self.history(ids)[rows]
            for bias in self.biases:
                bias.add_to(scores, history)
            if (penalty := bounded_factor(settings.repetition_penalty)) != 1:
                penalised = torch.where(scores < 0, scores * penalty, scores / penalty)
                scores = torch.where(_counts(history, scores) > 0, penalised, scores)
            if 0 < settings.no_repeat_ngram_size <= history.shape[1]:
                repeats = _would_repeat(history, settings.no_repeat_ngram_size)
                scores.masked_fill_(_counts(repeats, scores) > 0, -torch.inf)
        if self.counts_tokens:
            counts = _counts(ids[rows, self.prompt_length :], scores)
            scores -= _bounded(settings.frequency_penalty) * counts + _bounded(settings.presence_penalty) * (counts > 0)
        if settings.forced_bos_token_id is not None and ids.shape[1] == 1:
            scores.fill_(-torch.inf)[:, settings.forced_bos_token_id] = 0
        if settings.remove_invalid_values:
            scores.nan_to_num_(nan=0, posinf=LARGEST)
        for tokens in self._banned(ids.shape[1]):
            scores.index_fill_(1, tokens, -torch.inf)
        return scores

    def _banned(self, length: int) -> list[Tensor]:
        first = self.prompt_length + (self.settings.forced_bos_token_id is not None and self.prompt_length <= 1)
        bans = (
            (self.suppressed, True),
            (self.suppressed_at_first, length == first),
            (self.eos, length < self.min_length),
        )
        return [tokens for tokens, holds in bans if holds and len(tokens)]


class Bias:
    """Adds a number to the last token of each sequence, in the rows that end with the rest of it."""

    def __init__(
        self, name: str, pairs: list[tuple[tuple[int, ...], float]], vocab_size: int, device: torch.device
    ) -> None:
        if (highest := max(max(tokens) for tokens, _ in pairs)) >= vocab_size:
            raise ValueError(f"{name} holds token id {highest}, out of range for a vocab_size of {vocab_size}.")
        longest = max(len(tokens) for tokens, _ in pairs)
        sequences = to_device([(ANY_TOKEN,) * (longest - len(tokens)) + tokens for tokens, _ in pairs], device)
        self.starts, self.lasts = sequences[:, :-1], sequences[:, -1]
        self.amounts = to_device(
            [bias if bias == -math.inf else _bounded(bias) for _, bias in pairs], device, torch.float32
        )

    def add_to(self, scores: Tensor, history: Tensor) -> None:
        ends = F.pad(history, (self.starts.shape[1], 0), value=NO_TOKEN)[:, None, history.shape[1] :]
        matches = ((ends == self.starts) | (self.starts == ANY_TOKEN)).all(-1)  # (rows, sequences)
        scores.index_add_(1, self.lasts, torch.where(matches, self.amounts, 0))


def bounded_factor(value: float) -> float:
    return float(min(max(value, 1 / LARGEST), LARGEST))


def _bounded(value: float) -> float:
    return float(min(max(value, -LARGEST), LARGEST))


def _counts(ids: Tensor, scores: Tensor) -> Tensor:
    """(rows, vocab): how often each row of `ids` holds each token. NO_TOKEN counts for none."""
    return torch.zeros_like(scores).scatter_add_(1, ids.clamp(0, scores.shape[1] - 1), (ids >= 0).to(scores))


def _would_repeat(history: Tensor, size: int) -> Tensor:
    """The last token of each n-gram whose start the row now ends with, and NO_TOKEN for the other n-grams."""
    ngrams = history.unfold(1, size, 1)  # (batch, count, size)
    starts_alike = (ngrams[:, :, :-1] == history[:, None, history.shape[1] - size + 1 :]).all(-1)
    return torch.where(starts_alike, ngrams[:, :, -1], NO_TOKEN)
