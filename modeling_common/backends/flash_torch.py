"""The FlashAttention-2 kernels inside torch's CUDA builds. They need no install, but have no soft-cap.

Only their variable-length form takes a length for each row. Each KV head of each row is passed as a sequence
of its own, which makes the (slots, kv_heads, capacity, head_dim) cache a flat list of keys without a copy.
"""

import torch
from torch import Tensor

from ..support.torch_internals import flash_attention
from . import cuda
from .interface import AttentionSpec, Backend, Needs, Span


def attend(query: Tensor, keys: Tensor, values: Tensor, span: Span, spec: AttentionSpec) -> Tensor:
    batch, tokens, _, head_dim = query.shape
    kv_heads, capacity = keys.shape[1:3]
    window = spec.window if spec.window is not None and spec.window < capacity else None
    # A window argument would cost a one-token step its grouped reads and split keys, so it starts later instead.
    last_keys = window if tokens == 1 else None
    offsets = span.once(("offsets", last_keys), lambda: _offsets(span, tokens, kv_heads, capacity, last_keys))
    query = query.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(0, 2)  # (sequences * tokens, group, head_dim)
    group = query.shape[1]
    if tokens == 1 and group == 1:  # only a group of queries gets its keys split over the GPU's cores
        query = query.repeat(1, 2, 1)
    out = (_operator if torch.compiler.is_compiling() else _variable_length)(
        query,
        keys.reshape(-1, 1, head_dim),
        values.reshape(-1, 1, head_dim),
        *offsets,
        tokens,
        last_keys or capacity,
        spec.scale,
        None if window is None or tokens == 1 else window - 1,
    )
    return out[:, :group].unflatten(0, (batch, kv_heads, tokens)).transpose(1, 2).flatten(2, 3)


def _offsets(
    span: Span, tokens: int, kv_heads: int, capacity: int, last_keys: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's queries and keys start, and how many keys it has."""
    starts = torch.zeros_like(span.ends) if last_keys is None else span.window_starts(last_keys)
    starts, lengths = (x[:, None].expand(-1, kv_heads).flatten().contiguous() for x in (starts, span.ends - starts))
    sequences = torch.arange(len(starts) + 1, dtype=torch.int32, device=starts.device)
    heads = sequences[:-1]  # each sequence's index among the KV heads of all the slots
    if span.slots is not None:
        heads = (span.slots[:, None] * kv_heads + sequences[:kv_heads]).flatten()
    key_starts = heads * capacity + starts
    return sequences * tokens, torch.cat((key_starts, key_starts[-1:] + lengths[-1:])), lengths


def _variable_length(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    lengths: Tensor,
    tokens: int,
    most_keys: int,
    scale: float,
    window_left: int | None,
) -> Tensor:
    out = flash_attention(
        query,
        keys,
        values,
        query_starts,
        key_starts,
        tokens,
        most_keys,
        dropout_p=0.0,
        is_causal=tokens > 1,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window_left,
        window_size_right=None if window_left is None else 0,
        seqused_k=lengths,
    )
    return out.contiguous()


# Opaque to Inductor, whose layout rules for the aten operator may copy the cache.
_operator = torch.library.custom_op("fa_models::torch_flash_attention", _variable_length, mutates_args=())
_operator.register_fake(lambda query, *_: query.new_empty(query.shape))


def is_built() -> bool:
    return torch.backends.cuda.is_flash_attention_available()


def obstacle(needs: Needs) -> str | None:
    if reason := cuda.obstacle(needs):
        return reason
    return None if is_built() else "this build of torch lacks it"


BACKEND = Backend("torch_flash_attention", attend, obstacle, has_softcap=False, is_probed=True)
