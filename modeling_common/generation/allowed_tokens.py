"""`prefix_allowed_tokens_fn` as a logits processor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..support.transfer import to_device

AllowedFunction = Callable[[int, Tensor], Any]


class AllowedTokens:
    """Asks the function, with a prompt's number and a row's ids, which tokens may come next."""

    def __init__(self, function: AllowedFunction, prompts: int) -> None:
        if not callable(function):
            raise TypeError(f"prefix_allowed_tokens_fn must be callable, and a {type(function).__name__} is not.")
        self.function, self.prompts = function, prompts

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        mask, vocab_size = torch.full_like(scores, -torch.inf), scores.shape[1]
        for row, ids in enumerate(input_ids):
            prompt = row * self.prompts // len(input_ids)
            allowed = self.function(prompt, ids)
            tokens = to_device(allowed if isinstance(allowed, Tensor) else list(allowed), torch.device("cpu"))
            if not tokens.numel():
                raise ValueError(f"prefix_allowed_tokens_fn allowed no token for prompt {prompt}.")
            if outside := tokens[(tokens < 0) | (tokens >= vocab_size)].tolist():
                raise ValueError(
                    f"prefix_allowed_tokens_fn allowed token id {outside[0]}, "
                    f"out of range for a vocab_size of {vocab_size}."
                )
            mask[row, tokens] = 0
        # As in transformers, the function wins if the settings have banned all that it allows for a prompt.
        masked = (scores + mask).view(self.prompts, -1)
        return torch.where(masked.isneginf().all(-1, keepdim=True), mask.view_as(masked), masked).view_as(scores)
