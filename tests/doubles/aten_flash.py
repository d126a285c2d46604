"""A CPU kernel for `aten._flash_attention_forward`, the FlashAttention-2 inside torch's CUDA builds."""

import contextlib
import itertools

import torch

from . import kernel
from .kernel import read_integers, require, require_defined

_active = []  # (calls, fault) of each open installed(); the innermost one serves


@contextlib.contextmanager
def installed(fault=None):
    """Makes the operator work on CPU tensors, and yields the list of its calls.

    A call has the operator's arguments under their names in its schema, and `head_swap`.
    The operator has no soft-cap, so the fault "ignore_softcap" changes nothing.
    """
    kernel.check_fault(fault)
    calls = []
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not _active:
            library.impl("_flash_attention_forward", torch.compiler.disable(_forward), "CPU")
        _active.append((calls, fault))
        try:
            yield calls
        finally:
            _active.pop()


def _forward(
    query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, *,
    scale=None, window_size_left=None, window_size_right=None, seqused_k=None, alibi_slopes=None,
    block_table=None, num_splits=None,  # not in torch 2.11
):  # fmt: skip
    arguments = dict(locals())
    calls, fault = _active[-1]
    kernel.refuse(dropout=dropout_p or None, alibi_slopes=alibi_slopes, block_table=block_table)
    require(not return_debug_mask, "return_debug_mask needs dropout")
    require((cum_seq_q is None) == (cum_seq_k is None), "cum_seq_q and cum_seq_k must both be set, or neither")
    require((num_splits or 0) <= 128, "num_splits must be at most 128")
    kernel.check_operands(query, key, value, dims=4 if cum_seq_q is None else 3)
    heads, size = query.shape[-2:]
    require(size % 8 == 0, "the head size must be a multiple of 8")
    sides = [-1 if side is None else side for side in (window_size_left, window_size_right)]

    if cum_seq_q is None:  # max_q, max_k and seqused_k are ignored
        batch, queries = query.shape[:2]
        require(batch > 0, "the batch size must be positive")
        require(key.shape[0] == batch, "query and key must have one batch size")
        window = kernel.causal_window(*kernel.trim_window(sides, key.shape[1]), is_causal, queries)
        head_swap = kernel.swaps_heads(query, key, queries, window)
        lse = torch.empty(batch, heads, queries, dtype=torch.float32)
        rows = [(b, b, b) for b in range(batch)]
    else:
        window = kernel.causal_window(*sides, is_causal, max_q)
        head_swap = kernel.swaps_heads(query, key, max_q, window)  # before the trim: even a huge window loses it
        window = kernel.trim_window(window, max_k)
        require(not head_swap or len(query) == cum_seq_q.numel() - 1, "with max_q = 1, every row needs one query")
        lse = torch.empty(heads, len(query), dtype=torch.float32)
        spans = _spans(len(query), len(key), cum_seq_q, cum_seq_k, seqused_k, max_q, max_k)
        rows = [(in_q, in_k, (..., in_q)) for in_q, in_k in spans]

    calls.append(kernel.record(**arguments, head_swap=head_swap))
    scale = size**-0.5 if scale is None else scale
    out = torch.empty_like(query)
    for in_q, in_k, in_lse in rows:
        out[in_q], lse[in_lse] = kernel.attend(query[in_q], key[in_k], value[in_k], scale, window, 0.0, fault)
    rng_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, lse, rng_state, unused, query.new_empty(0)


def _spans(total_q, total_k, cum_seq_q, cum_seq_k, seqused_k, max_q, max_k):
    """Each row's slice of the packed queries and of the packed keys."""
    batch = cum_seq_q.numel() - 1
    require(batch > 0, "the batch size must be positive")
    q_offsets = read_integers("cum_seq_q", cum_seq_q, batch + 1)
    k_offsets = read_integers("cum_seq_k", cum_seq_k, batch + 1)
    if seqused_k is None:
        k_lengths = [end - start for start, end in itertools.pairwise(k_offsets)]
    else:
        k_lengths = read_integers("seqused_k", seqused_k, batch)
    require_defined(q_offsets[0] == 0 and q_offsets[-1] == total_q, f"cum_seq_q doesn't span the {total_q} queries")

    spans = []
    for (first, last), start, n in zip(itertools.pairwise(q_offsets), k_offsets[:-1], k_lengths, strict=True):
        require_defined(0 <= last - first <= max_q, f"a row of {last - first} queries with max_q = {max_q}")
        require_defined(0 <= n <= max_k, f"a row of {n} keys with max_k = {max_k}")
        require_defined(0 <= start <= total_k - n, f"keys {start} to {start + n} of {total_k}")
        spans.append((slice(first, last), slice(start, start + n)))
    return spans
