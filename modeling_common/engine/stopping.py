"""Which rows have finished."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..generation.prompt import Prompt
from ..padded.cache import PADDING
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
    def __init__(self, settings: Settings, prompt: Prompt, criteria: Iterable[Criterion], tokenizer: Any) -> None:
        self.eos = prompt.ids.new_tensor(settings.eos_token_id)
        self.criteria = StoppingCriteriaList(criteria)
        if settings.stop_strings:
            if tokenizer is None:
                raise ValueError("stop_strings needs the tokenizer: pass tokenizer= to generate.")
            self.criteria.append(_StopStrings(settings.stop_strings, prompt, tokenizer))

    def __call__(self, sequences: Tensor, scores: Any) -> Tensor:
        stops = (sequences[:, -1:] == self.eos).any(1)
        return stops | self.criteria(sequences, scores) if self.criteria else stops


class _StopStrings:
    """Stops a row when its last token completes one of the strings, wherever the string began."""

    def __init__(self, strings: tuple[str, ...], prompt: Prompt, tokenizer: Any) -> None:
        self.strings, self.prompt, self.tokenizer = strings, prompt, tokenizer
        # At worst a token a byte, and a few more: a decoder may trim the first, or meet half a character.
        self.tail = max(len(string.encode()) for string in strings) + 4

    def __call__(self, sequences: Tensor, _: Any) -> Tensor:
        tails = self.prompt.history(sequences)[:, -self.tail :].tolist()
        return torch.tensor([self._is_completed([token for token in tail if token != PADDING]) for tail in tails])

    def _is_completed(self, tokens: list[int]) -> bool:
        before, after = self.tokenizer.decode(tokens[:-1]), self.tokenizer.decode(tokens)
        unchanged = len(os.path.commonprefix((before, after)))  # noqa: RUF071  (they are no paths)
        return any(string in after[max(0, unchanged - len(string) + 1) :] for string in self.strings)
