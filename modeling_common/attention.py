"""The one door to attention: a call stores the new keys and attends to what each row holds."""

import torch
from torch import Tensor

from .backends import eager, sdpa
from .backends.interface import AttentionSpec
from .kernels import dispatch
from .padded.cache import PADDING
from .padded.chunk import Chunk
from .support.torch_internals import is_transformed

__all__ = ["AttentionSpec", "Chunk", "attend"]


def attend(query: Tensor, key: Tensor, value: Tensor, chunk: Chunk, spec: AttentionSpec) -> Tensor:
    """Causal attention. query, key, value and the result are (batch, tokens, heads, head_dim)."""
    padding, dtype = chunk.padding, query.dtype
    if chunk.cache is not None:
        if padding is not None:
            key, value = padding.align(key), padding.align(value)
        keys, values = _store(key, value, chunk, spec.layer)
    else:
        if padding is not None:
            key, value = padding.to_slots(key), padding.to_slots(value)
        keys, values = key.transpose(1, 2), value.transpose(1, 2)
    query = _cast(query if padding is None else padding.align(query), keys.dtype)

    backend = chunk.backend
    if not backend.is_differentiable and _needs_standard_operators(query, keys, values):
        backend = sdpa.BACKEND
    out = backend.attend(query, keys, values, chunk.span, spec)
    if chunk.attentions is not None:
        chunk.attentions.append(_weights_by_column(query, keys, chunk, spec))
    return _cast(out if padding is None else padding.unalign(out), dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # they differ only under autocast


def _needs_standard_operators(*tensors: Tensor) -> bool:
    return any(tensor.requires_grad for tensor in tensors) or is_transformed()


def _store(key: Tensor, value: Tensor, chunk: Chunk, layer: int) -> tuple[Tensor, Tensor]:
    """Writes right-aligned tokens to the cache, and returns views of the batch's rows of it."""
    assert chunk.cache is not None
    buffers = chunk.cache.keys_and_values(layer)
    keys, values = (buffer if len(buffer) == chunk.batch else buffer[: chunk.batch] for buffer in buffers)
    if (kernels := dispatch.kernels_for(key, value, keys)) is not None and not dispatch.is_traced():
        kernels.store(key, value, keys, values, chunk.span.ends, None, chunk.counts)
        return keys, values

    rows, slots, is_stored = chunk.span.once("slots", lambda: _destinations(chunk, keys.shape[2]))
    for buffer, new in zip(buffers, (key, value), strict=True):
        new = _cast(new, buffer.dtype)
        buffer[rows, :, slots] = new if is_stored is None else torch.where(is_stored, new, buffer[rows, :, slots])
    return keys, values


def _destinations(chunk: Chunk, capacity: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Shapes stay fixed: a token that must not be stored gets a slot too, and writes back what that slot holds."""
    ends = chunk.span.ends
    rows = torch.arange(chunk.batch, device=ends.device)[:, None]
    from_end = torch.arange(chunk.tokens, device=ends.device) - chunk.tokens
    slots = (ends[:, None] + from_end) % capacity
    if chunk.padding is None and chunk.checks.passed is None:
        return rows, slots, None
    return rows, slots, (from_end >= -chunk.counts[:, None])[:, :, None, None]


def _weights_by_column(query: Tensor, keys: Tensor, chunk: Chunk, spec: AttentionSpec) -> Tensor:
    """(batch, heads, tokens, columns so far), with zeros for padding."""
    positions = chunk.span.positions(chunk.tokens)
    weights = eager.weights(query, keys, eager.visible(positions, 0, keys.shape[2], spec.window), spec)
    real = torch.ones_like(positions, dtype=torch.bool)
    if chunk.padding is not None:
        real = chunk.padding.real
        weights = chunk.padding.unalign(weights.transpose(1, 2)).transpose(1, 2) * real[:, None, :, None]
    if chunk.cache is not None:
        real = torch.cat((chunk.cache.tokens[: chunk.batch, : chunk.cache.get_seq_length()] != PADDING, real), dim=1)
    slots = (real.cumsum(1) - 1).clamp(min=0)
    return weights.take_along_dim(slots[:, None, None], dim=3) * real[:, None, None]
