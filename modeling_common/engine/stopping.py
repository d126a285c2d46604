"""Which rows have finished."""

import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..step.model import Ranks
from .settings import Settings

Criterion = Callable[[Tensor, Any], Tensor | bool]


class StoppingCriteria:
    """An optional base class: any callable from (input_ids, scores) to a bool, or one for each row, will do."""

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor | bool:
        raise NotImplementedError


class StoppingCriteriaList(list[Criterion]):
    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stops = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        for criterion in self:
            stops |= torch.as_tensor(criterion(input_ids, scores, **kwargs), dtype=torch.bool, device=stops.device)
        return stops


class Stopper:
    """Ends a sequence at an EOS id, at a stop string, or when one of the caller's criteria says so."""

    def __init__(self, settings: Settings, criteria: Iterable[Criterion], tokenizer: Any, ranks: Ranks) -> None:
        if settings.stop_strings and tokenizer is None:
            raise ValueError("stop_strings needs the tokenizer: pass tokenizer= as well.")
        self.eos, self.strings, self.tokenizer = settings.eos_token_id, settings.stop_strings, tokenizer
        self.criteria, self.ranks = StoppingCriteriaList(criteria), ranks
        if settings.max_time is not None:
            deadline = time.monotonic() + settings.max_time
            self.criteria.append(lambda *_: time.monotonic() > deadline)
        # The last tokens that matter. A string takes at worst a token a byte, and a few more are needed because
        # decoding may trim the first token, or meet half a character.
        self.tail = max((len(string.encode()) + 4 for string in self.strings), default=1)

    def is_ended(self, tokens: list[int]) -> bool:
        """Whether the last token is an EOS id or completes a stop string, wherever that began."""
        if tokens[-1] in self.eos or not self.strings:
            return tokens[-1] in self.eos
        tokens = [token for token in tokens[-self.tail - 3 :] if token >= 0]  # a prompt of embeddings has no ids
        # SentencePiece decodes a run of byte tokens only as a whole, so a cut inside a character spoils all of it.
        # A character has at most four bytes: of four cuts in a row, one is clean.
        for tail in (tokens[-self.tail - more :] for more in range(4)):
            if not (after := self.tokenizer.decode(tail)).startswith("\N{REPLACEMENT CHARACTER}"):
                break
        if not any(string in after for string in self.strings):
            return False
        earlier = (self.tokenizer.decode(tail[:-fewer]) for fewer in range(1, 5))
        unchanged = max(len(os.path.commonprefix((before, after))) for before in earlier)  # noqa: RUF071  (no paths)
        return any(string in after[max(0, unchanged - len(string) + 1) :] for string in self.strings)

    def ask_criteria(self, ids: Tensor, scores: Any) -> list[bool]:
        return self.ranks.first(self.criteria(ids, scores)).tolist() if self.criteria else [False] * len(ids)
