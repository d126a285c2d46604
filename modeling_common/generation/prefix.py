"""Keeps the part of a used cache that a new prompt starts with."""

import torch
from torch import Tensor

from ..padded.cache import PADDING, StaticCache


def keep_common_prefix(cache: StaticCache, tokens: Tensor, long_rope: Tensor | None) -> int:
    """Makes the cache hold the first columns of `tokens` (ids and PADDING), as many as it can, and returns how many.

    Rows are compared by their real tokens, so the padding may have changed. Every row keeps its last token to compute.
    """
    batch, width = tokens.shape
    real = tokens != PADDING
    held = cache.tokens[:batch, : cache.get_seq_length()]
    shared = min(width, held.shape[1])
    alike = _real_first(tokens)[:, :shared] == _real_first(held)[:, :shared]
    reusable = torch.minimum(alike.cumprod(1).sum(1), real.sum(1) - 1)
    if long_rope is not None:
        reusable *= cache.long_rope[:batch] == long_rope
    columns = (real.cumsum(1) <= reusable[:, None]).sum(1).min()

    with cache.changing():
        cache.tokens.fill_(PADDING)
        cache.tokens[:batch, :width] = tokens
        cache.rewind(columns)
    return int(columns)


def _real_first(tokens: Tensor) -> Tensor:
    return tokens.gather(1, (tokens == PADDING).int().argsort(dim=1, stable=True))
