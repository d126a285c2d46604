"""A sequence of tokens, and how much of it its slot of the cache holds."""

from dataclasses import dataclass, field

from torch import Tensor

from .logprobs import Logprobs
from .settings import Settings
from .speculation import PromptLookup


@dataclass(eq=False)
class Sequence:
    """It stays with its slot, so that the next prompt can keep the prefix that the two share."""

    slot: int
    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many of them have their keys in the slot
    long_table: bool = False  # whether LongRoPE's long table turned those keys

    logits: Tensor | None = None  # (vocab,) after the last token, once all are computed
    guesses: list[tuple[int, Tensor]] = field(default_factory=list)  # computed past the end, with the logits after each
    unread: int = 0  # tokens that were computed past the end before the host had read them

    prompt_length: int = 0
    limit: int = 0  # the most tokens that will be computed
    chunk_size: int | None = None
    lookup: PromptLookup | None = None
    logprobs: Logprobs | None = None  # if they are wanted: those of the prompt's tokens after the first

    def shared_prefix(self, prompt: list[int]) -> int:
        """The prompt's last token doesn't count: it is always computed, for its logits."""
        most = min(self.computed, len(prompt) - 1)
        return next((i for i in range(most) if self.tokens[i] != prompt[i]), most)

    def start(self, prompt: list[int], new_tokens: int, settings: Settings, logprobs: Logprobs | None = None) -> None:
        self.computed = 0 if logprobs else self.shared_prefix(prompt)
        self.tokens, self.logits, self.guesses, self.unread = list(prompt), None, [], 0
        self.prompt_length = len(prompt)
        self.limit = len(prompt) + max(new_tokens - 1, 0)  # the last new token is never fed
        self.chunk_size = settings.prefill_chunk_size
        self.lookup = PromptLookup(settings) if settings.prompt_lookup_num_tokens else None
        self.logprobs = logprobs

    def forget_logits(self) -> None:
        """Its last token will be computed again."""
        if self.logits is not None:
            self.logits, self.guesses, self.computed = None, [], len(self.tokens) - 1

    def append(self, token: int) -> None:
        """A token that was guessed, or fed before it was read, is computed already."""
        self.tokens.append(token)
        self.logits = None
        if self.unread:
            self.unread, self.computed = self.unread - 1, self.computed + 1
        elif self.guesses and self.guesses[0][0] == token:
            self.logits, self.computed = self.guesses.pop(0)[1], self.computed + 1
        else:
            self.guesses = []
