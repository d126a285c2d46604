"""A checked batch of prompts, and the way between its columns and each row's own tokens."""

from typing import Any

import torch
from torch import Tensor

from ..engine.settings import Settings
from ..padded import masks
from ..padded.columns import PADDING
from ..padded.inputs import checked_token_ids, require_token_ids
from ..support.value_checks import Checks


class Prompt:
    def __init__(self, input_ids: Any, mask: Tensor | None, settings: Settings, vocab_size: int, device: torch.device):
        self.ids = require_token_ids(input_ids).to(device, torch.int64)
        self.batch, self.width = self.ids.shape
        checks = Checks(device)
        if mask is not None:
            real = masks.real_tokens(mask, (self.batch, self.width), None, [], checks).to(device)
        elif settings.pad_token_id is not None and settings.pad_token_id not in settings.eos_token_id:
            real = self.ids != settings.pad_token_id
        else:
            real = torch.ones_like(self.ids, dtype=torch.bool)
        checked_token_ids(self.ids, real, vocab_size, checks)
        marked = self.ids.masked_fill(~real, PADDING)
        self.rows: list[list[int]] = marked.tolist()  # by column, as a cache records them
        self.tokens = [[token for token in row if token != PADDING] for row in self.rows]
        if [] in self.tokens:
            raise ValueError(f"Row {self.tokens.index([])} of the prompt is empty: it is all padding.")
        self._right_aligned = marked.gather(1, real.int().argsort(dim=1, stable=True))

    def history(self, sequences: Tensor) -> Tensor:
        """`sequences`, several to a prompt, with each row's tokens unbroken at the right and PADDING before them."""
        prompts = self._right_aligned.repeat_interleave(len(sequences) // self.batch, dim=0)
        return torch.cat((prompts, sequences[:, self.width :]), dim=1)

    def by_column(self, sequences: list[list[int]]) -> list[list[int]]:
        """Token lists that start with the prompts, several to each, with the padding put back."""
        origins = (row * self.batch // len(sequences) for row in range(len(sequences)))
        return [self.rows[i] + tokens[len(self.tokens[i]) :] for i, tokens in zip(origins, sequences, strict=True)]
