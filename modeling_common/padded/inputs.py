"""Checks on a forward's arguments, made before any work."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..step.model import LanguageModel
from ..support import validation
from ..support.torch_internals import is_autocasting, is_exporting
from ..support.value_checks import Checks

IGNORED_LABEL = -100


def check_inputs(
    model: LanguageModel,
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
            validation.refuse_unknown("forward", name, inspect.signature(type(model).forward).parameters)
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("Give exactly one of input_ids and inputs_embeds.")
    if inputs_embeds is None:
        given = require_token_ids(input_ids)
    else:
        validation.require_instance("inputs_embeds", inputs_embeds, Tensor)
        given = inputs_embeds
        if given.dtype != model.dtype and not is_autocasting():
            raise TypeError(f"inputs_embeds has dtype {given.dtype}, but the model has {model.dtype}.")
        if given.dim() != 3 or given.shape[2] != model.config.hidden_size or given.numel() == 0:
            raise ValueError(
                f"inputs_embeds must be (batch, tokens, {model.config.hidden_size}), not {tuple(given.shape)}."
            )
    if given.device != model.device:
        raise ValueError(f"The inputs are on device {given.device}, but the model is on {model.device}.")

    if isinstance(logits_to_keep, Tensor):
        _require_within("logits_to_keep", logits_to_keep, -given.shape[1], given.shape[1])
    elif logits_to_keep is not None:
        validation.require_int("logits_to_keep", logits_to_keep, least=0)
    if labels is not None:
        validation.require_indices("labels", labels)
        if labels.shape != given.shape[:2] or isinstance(logits_to_keep, Tensor) or logits_to_keep:
            raise ValueError(f"labels must have the inputs' shape {tuple(given.shape[:2])}, with no logits_to_keep.")
        _require_within("labels", labels.masked_fill(labels == IGNORED_LABEL, 0), 0, model.config.vocab_size)
    if output_attentions and not model.attention_backend.forms_weights:
        raise ValueError('output_attentions needs attn_implementation="eager": other kernels never form the weights.')
    if model.training and model.config.attention_dropout and torch.is_grad_enabled():
        validation.refuse("Training with attention_dropout", "load with attention_dropout=0.0")
    return given.shape[0], given.shape[1]


def _require_within(name: str, indices: Tensor, start: int, stop: int) -> None:
    """On a GPU a bad index would be a device assert, which ends the process's use of it."""
    validation.require_indices(name, indices)
    if not Checks(indices.device).in_graph and (outside := indices[(indices < start) | (indices >= stop)]).numel():
        raise ValueError(f"{name} holds {int(outside[0])}, out of the range from {start} to {stop - 1}.")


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
    validation.require_indices("input_ids", input_ids)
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


def check_position_ids(
    position_ids: Tensor, shape: tuple[int, int], largest_step: float | None, checks: Checks
) -> None:
    """`largest_step` is set where transformers would take a jump in the positions for the start of a new document."""
    validation.require_instance("position_ids", position_ids, Tensor)
    if position_ids.dim() != 2 or position_ids.shape[1] != shape[1] or len(position_ids) not in (1, shape[0]):
        raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}, not {shape}.")
    if largest_step is not None and not is_exporting():  # where `diff` would rule out one token
        checks.require(
            lambda: (position_ids.diff() > 0) & (position_ids.diff() <= largest_step),
            lambda: (
                "position_ids jump within a row, and there is no attention_mask. Packed documents are not supported."
            ),
        )
