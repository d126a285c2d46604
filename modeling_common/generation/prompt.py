"""A checked batch of prompts."""

from typing import Any

import torch
from torch import Tensor

from ..engine.settings import Settings
from ..padded import masks
from ..padded.cache import PADDING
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
        self.lengths: list[int] = real.sum(1).tolist()
        if 0 in self.lengths:
            raise ValueError(f"Row {self.lengths.index(0)} of the prompt is empty: it is all padding.")
        checked_token_ids(self.ids, real, vocab_size, checks)
        self.tokens = self.ids.masked_fill(~real, PADDING)  # as a cache records them
        self._right_aligned = self.tokens.gather(1, real.int().argsort(dim=1, stable=True))

    def history(self, sequences: Tensor) -> Tensor:
        """`sequences`, several to a prompt, with each row's tokens unbroken at the right and PADDING before them."""
        prompts = self._right_aligned.repeat_interleave(len(sequences) // self.batch, dim=0)
        return torch.cat((prompts, sequences[:, self.width :]), dim=1)
