"""Reduces an `attention_mask` to which of the new tokens are real. Attention itself never sees a mask."""

import torch
from torch import Tensor

from ..support import validation
from ..support.value_checks import Checks
from .columns import Past

HIDDEN_BELOW = -1e4  # an additive mask hides a key with anything from here down


def real_tokens(
    mask: Tensor, shape: tuple[int, int], past: Past | None, windows: list[int | None], checks: Checks
) -> Tensor:
    """(batch, tokens) booleans."""
    validation.require_instance("attention_mask", mask, Tensor)
    if mask.dim() == 2 and mask.shape[0] == shape[0] and mask.shape[1] >= shape[1]:
        return _from_2d(mask, shape, past, checks)
    if mask.dim() == 4 and mask.shape[0] in (1, shape[0]) and mask.shape[2] == shape[1] <= mask.shape[3]:
        return _from_4d(mask.expand(shape[0], -1, -1, -1), shape, past, windows, checks)
    raise ValueError(_wrong_shape(mask, shape, None))


def _wrong_shape(mask: Tensor, shape: tuple[int, int], past: Past | None) -> str:
    held = "" if past is None else f" after {int(past.columns)} cached columns"
    return (
        f"attention_mask has shape {tuple(mask.shape)}, which does not fit inputs of shape {tuple(shape)}{held}. "
        "It must have a row for each input row, and a column for each new token or for each token so far."
    )


def _from_2d(mask: Tensor, shape: tuple[int, int], past: Past | None, checks: Checks) -> Tensor:
    tokens, width = shape[1], mask.shape[1]
    real = mask != 0
    checks.require(lambda: real == mask, lambda: "A 2-D attention_mask may hold only 1 (a token) and 0 (padding).")
    if width == tokens:
        return real
    if past is None:
        raise ValueError(_wrong_shape(mask, shape, None))
    if width != past.capacity:  # a static-shaped mask spans the whole cache
        checks.require(lambda: past.columns + tokens == width, lambda: _wrong_shape(mask, shape, past))
    columns = torch.arange(width, device=mask.device)
    checks.require(
        lambda: (real == past.was_real(columns)) | (columns >= past.columns),
        lambda: "attention_mask disagrees with the cache about which earlier tokens were padding. Reset the cache.",
    )
    return real[:, (past.columns + columns[:tokens]).clamp(max=width - 1)]


def _from_4d(
    mask: Tensor, shape: tuple[int, int], past: Past | None, windows: list[int | None], checks: Checks
) -> Tensor:
    """Reads the padding off the diagonal, then makes sure that the mask says nothing more."""
    tokens, width = shape[1], mask.shape[3]
    refusal = (
        "A 4-D attention_mask may say only causal, padding and the model's own sliding window. This one says "
        "something else, which can't be honoured."
    )
    allowed = mask
    if mask.is_floating_point():
        allowed = mask == 0
        checks.require(lambda: allowed | (mask <= HIDDEN_BELOW), lambda: refusal)
    elif mask.dtype != torch.bool:
        raise ValueError(f"A 4-D attention_mask must be boolean or additive, not {mask.dtype}.")

    start = mask.new_zeros((), dtype=torch.long) if past is None else past.columns
    first = (start + tokens - width).clamp(min=0)  # a sliding layer's mask covers only the latest columns
    keys, queries = first + torch.arange(width, device=mask.device), start + torch.arange(tokens, device=mask.device)
    age = queries[:, None] - keys  # (tokens, width)
    # Masks made for SDPA let a query with nothing to see, which is padding, see everything.
    unmasked = allowed[:, 0].all(-1) & (age < 0).any(-1)
    real = (allowed[:, 0] & (age == 0)).any(-1) & ~unmasked

    real_keys = real[:, (keys - start).clamp(0, tokens - 1)]
    if past is not None:
        real_keys = torch.where(keys < start, past.was_real(keys), real_keys)
    causal = (age >= 0) & real_keys[:, None]  # (batch, tokens, width)
    token_age = causal.flip(-1).cumsum(-1).flip(-1) - 1  # the same as `age` unless there are holes

    def says(expected: Tensor) -> Tensor:
        return torch.where(real[:, None, :, None], allowed == expected[:, None], True).all()

    def is_understood() -> Tensor:
        understood = says(causal)
        for window in {window for window in windows if window is not None}:
            understood = understood | says(causal & (age < window)) | says(causal & (token_age < window))
        # A query that sees everything though it has real keys before it is no padding, nor is a row of them.
        sees_ahead = unmasked & (causal.any(-1) | allowed.flatten(1).all(-1, keepdim=True))
        sees_stray_keys = (allowed[:, 0] & ~causal).any(-1) & ~real & ~unmasked
        return understood & ~(sees_ahead | sees_stray_keys).any()

    checks.require(is_understood, lambda: refusal)
    return real
