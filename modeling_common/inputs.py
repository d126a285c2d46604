"""Checks on a forward's arguments, made before any work."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import limits, spellings
from .graphs import Checks

if TYPE_CHECKING:
    from .causal_lm import CausalLM


def check_inputs(
    model: "CausalLM",
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    labels: Tensor | None,
    logits_to_keep: int | Tensor | None,
    output_attentions: bool | None,
    unsupported: dict[str, Any],
) -> tuple[int, int]:
    """Returns (batch, tokens)."""
    for name, value in unsupported.items():
        if value is not None:
            spellings.refuse_unknown("forward", name, inspect.signature(type(model).forward).parameters)
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("Give exactly one of input_ids and inputs_embeds.")
    if inputs_embeds is None:
        given = require_token_ids(input_ids)
    else:
        given = inputs_embeds
        if given.dim() != 3 or given.shape[2] != model.config.hidden_size or given.numel() == 0:
            raise ValueError(
                f"inputs_embeds must be (batch, tokens, {model.config.hidden_size}), not {tuple(given.shape)}."
            )
    if given.device != model.device:
        raise ValueError(f"The inputs are on device {given.device}, but the model is on {model.device}.")

    if logits_to_keep is not None and not isinstance(logits_to_keep, Tensor):
        limits.require_int("logits_to_keep", logits_to_keep, least=0)
    if labels is not None and (labels.shape != given.shape[:2] or isinstance(logits_to_keep, Tensor) or logits_to_keep):
        raise ValueError(f"labels must have the inputs' shape {tuple(given.shape[:2])}, with no logits_to_keep.")
    if output_attentions and model.attention_kernel != "eager":
        raise ValueError('output_attentions needs attn_implementation="eager": other kernels never form the weights.')
    if model.training and model.config.attention_dropout and torch.is_grad_enabled():
        spellings.refuse("Training with attention_dropout", "load with attention_dropout=0.0")
    return given.shape[0], given.shape[1]


def require_token_ids(input_ids: Any) -> Tensor:
    if not isinstance(input_ids, Tensor):
        raise TypeError(
            f"input_ids must be a tensor, not a {type(input_ids).__name__}. "
            'Tokenize with return_tensors="pt", and unpack a dictionary with **.'
        )
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have shape (batch, tokens), not {tuple(input_ids.shape)}.")
    if input_ids.numel() == 0:
        raise ValueError(f"input_ids is empty: its shape is {tuple(input_ids.shape)}.")
    if input_ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"input_ids must hold int64 or int32 token ids, not {input_ids.dtype}.")
    return input_ids


def checked_token_ids(input_ids: Tensor, real: Tensor | None, vocab_size: int, checks: Checks) -> Tensor:
    """Ids that are safe to look up."""
    ids = input_ids if real is None else input_ids * real
    if checks.skipped:
        return ids
    safe = ids.clamp(0, vocab_size - 1)
    checks.require(
        lambda: ids == safe,
        lambda: f"input_ids holds token id {int(ids[ids != safe][0])}, out of range for a vocab_size of {vocab_size}.",
    )
    return safe
