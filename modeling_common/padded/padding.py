"""Moves a padded chunk's tokens between the caller's columns and the layout that attention wants."""

import torch
from torch import Tensor


class Padding:
    """Three layouts of (batch, tokens, ...) tensors, and the indices between them.

    columns: as the caller gave them.
    model:   the same or, when `packed`, one row of only the real tokens, which skips the padding's arithmetic.
    aligned: each row's real tokens moved to its right end, so that its last query is its last key.
    """

    def __init__(self, real: Tensor, packed: bool) -> None:
        batch, tokens = real.shape
        self.real, self.packed = real, packed
        self.seen = real.cumsum(1)  # real tokens up to and including each column
        self.counts = self.seen[:, -1]
        columns = torch.arange(tokens, device=real.device)
        row_starts = torch.arange(batch, device=real.device)[:, None] * tokens
        pads = tokens - self.counts[:, None]

        latest_real = row_starts + pads + self.seen - 1  # where the last real token so far is, once aligned
        aligned_at = torch.where(real, latest_real, row_starts + columns - self.seen)
        column_at = (
            torch.zeros_like(aligned_at).flatten().scatter(0, aligned_at.flatten(), (row_starts + columns).flatten())
        )
        token_at = (real.flatten().cumsum(0) - 1).clamp(min=0)[column_at] if packed else column_at

        self.aligned = token_at.view(batch, tokens)  # where each aligned token is in the model's layout
        self.order = self.to_model(aligned_at)  # the reverse
        self._columns = token_at[latest_real.clamp(min=0)]

    def to_model(self, x: Tensor) -> Tensor:
        """From columns."""
        return x[self.real][None] if self.packed else x

    def to_columns(self, hidden: Tensor, earlier: Tensor | float) -> Tensor:
        """Padding takes the state of the last real token before it, or `earlier` where the chunk has none."""
        return torch.where(self.seen[:, :, None] > 0, hidden.flatten(0, 1)[self._columns], earlier)
