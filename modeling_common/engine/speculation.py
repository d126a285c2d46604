"""Prompt lookup: guess that the text goes on as it did before, and compute the logits after each guess in one step.

The search loop is unchanged. It picks each token as usual, and when that is the guess, the next logits are already
there. So greedy output and sampling's distribution are exactly those of plain decoding.
"""

from torch import Tensor

from ..generation.prompt import Prompt
from ..padded.cache import PADDING
from .decoder import Decoder
from .settings import Settings


class Speculator:
    """Stands in for `Decoder.next_logits`, for a batch of one."""

    def __init__(self, decoder: Decoder, prompt: Prompt, settings: Settings) -> None:
        if decoder.rows > 1:
            raise ValueError("prompt_lookup_num_tokens needs one prompt, one returned sequence and no beams.")
        self.decoder = decoder
        self.guess_length, self.longest_match = settings.prompt_lookup_num_tokens, settings.max_matching_ngram_size
        self.history: list[int] = []
        self.followers: dict[tuple[int, ...], int] = {}  # n-gram: where the text after its latest use starts
        self.expected: int | None = None  # where in the history the text is being copied from
        self.was_expected = False  # whether the last token was; a wrong guess is dear, so that is waited for
        self.pending: list[tuple[int, Tensor]] = []  # a guess, and the logits after it
        for token in prompt.tokens[0].tolist():
            if token != PADDING:
                self._append(token)

    def next_logits(self, sequences: Tensor) -> Tensor:
        token = int(sequences[0, -1])
        self._append(token)
        if self.pending and self.pending[0][0] == token:
            return self.pending.pop(0)[1]
        self.decoder.rewind(sequences.shape[1] - 1)
        guesses = self._guess() if self.guess_length < self.decoder.room() else []
        first, *rest = self.decoder.feed(sequences.new_tensor([[token, *guesses]])).unbind(1)
        self.pending = list(zip(guesses, rest, strict=True))
        return first

    def _append(self, token: int) -> None:
        end = len(self.history)
        for size in range(1, min(self.longest_match, end) + 1):
            self.followers[tuple(self.history[end - size :])] = end
        self.was_expected = self.expected is not None and self.history[self.expected] == token
        self.expected = self.expected + 1 if self.was_expected and self.expected is not None else None
        self.history.append(token)

    def _guess(self) -> list[int]:
        """All `guess_length` tokens or none, since each width of step is recorded separately."""
        for size in range(self.longest_match, 0, -1):
            if self.expected is None:
                self.expected = self.followers.get(tuple(self.history[-size:]))
        if self.expected is None or not self.was_expected:
            return []
        source = self.history[self.expected : self.expected + self.guess_length]
        return [source[i % len(source)] for i in range(self.guess_length)]  # a short source is a loop
