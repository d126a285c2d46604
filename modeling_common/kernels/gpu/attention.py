"""Flash attention on the static cache in place, for prompts and decode steps alike.

A program serves one KV head of one row, for a tile of its queries: tokens times the heads that share those keys.
When that leaves processors idle, the keys that the tile sees are split between programs, and a second kernel merges
their parts. The split is worked out on the device from each row's length, so it follows the length inside a graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .card import MOST_REGISTERS, Card
from .launch import require
from .primitives import LOG2_E, dot, take_turn, tanh

MOST_SPLITS = 32
FEW_QUERIES = 64  # for one KV head. Up to here a call is bound by reading the keys


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def tiling_for(queries: int, head_dim: int, card: Card) -> Tiling:
    """Chosen by timing on an H200, among those that don't spill. Before sm90, they fit 99 KiB of shared memory."""
    is_wide = head_dim > 128
    keys = 32 if is_wide else 64
    if queries <= FEW_QUERIES:
        return Tiling(16, keys, 4, 3)
    return Tiling(128, 64, 8, 2 if is_wide else 3) if card.capability == 90 else Tiling(2 * keys, keys, 8, 2)


def attend(
    card: Card,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    slots: Tensor,
    scale: float,
    window: int,
    cap: float,
) -> Tensor:
    """Row b's last query is token ends[b] - 1 of slot slots[b]. A window or a cap of 0 is none.

    query and the result: (rows, tokens, heads, head_dim). keys and values: (slots, kv_heads, capacity, head_dim).
    A query before position 0, and every query of a row whose slot or end lies outside the cache, gives zeros.
    """
    rows, tokens, heads, head_dim = query.shape
    slot_count, kv_heads, capacity, _ = keys.shape
    fits = keys.shape == values.shape and keys.shape[3] == head_dim and heads % kv_heads == 0
    fits = fits and ends.shape == slots.shape == (rows,) and query.dtype is keys.dtype is values.dtype
    require(fits and all(x.stride(-1) == 1 for x in (query, keys, values)), "attention", query, keys, values, ends)
    out = query.new_empty(query.shape)
    if not out.numel():
        return out
    group, window = heads // kv_heads, min(window or capacity, capacity)
    tiling = tiling_for(tokens * group, head_dim, card)
    programs = rows * kv_heads * triton.cdiv(tokens * group, tiling.queries)
    wanted = card.processors // programs
    if tokens * group > FEW_QUERIES and wanted < 4:  # merging so many queries would cost more than is gained
        wanted = 1
    splits = max(1, min(wanted, triton.cdiv(window, tiling.keys), MOST_SPLITS))
    queries = rows * tokens * heads
    parts = query.new_empty((queries * splits if splits > 1 else 1, head_dim), dtype=torch.float32)
    log_sums = parts.new_empty(len(parts))
    sizes = {"HEAD_DIM": head_dim, "WIDTH": max(16, triton.next_power_of_2(head_dim))}
    card.launch(
        attention,
        (programs, splits),
        *(query, keys, values, ends, slots, out, parts, log_sums),
        *(*query.stride()[:3], *keys.stride()[:3], *values.stride()[:3]),
        *(rows, tokens, kv_heads, group, slot_count, capacity, window, float(scale), float(cap)),
        IS_CAPPED=bool(cap),
        **sizes,
        QUERIES=tiling.queries,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=MOST_REGISTERS,
    )
    if splits > 1:
        card.launch(merge_splits, (queries,), parts, log_sums, out, splits, **sizes, SPLITS=MOST_SPLITS, num_warps=4)
    return out


@triton.jit(
    do_not_specialize=["rows", "tokens", "kv_heads", "group", "slot_count", "capacity", "window"],
    do_not_specialize_on_alignment=["ends", "slots"],
)
def attention(
    query, keys, values, ends, slots, out, parts, log_sums,
    query_row, query_token, query_head, key_slot, key_head, key_token, value_slot, value_head, value_token,
    rows, tokens, kv_heads, group, slot_count, capacity, window, scale, cap,
    IS_CAPPED: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAPS)
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    kv_head, row = (program % kv_heads).to(tl.int64), (program // kv_heads % rows).to(tl.int64)
    tile = (tl.num_programs(0) - 1 - program) // (kv_heads * rows)  # the last queries see most keys, and start first
    slot, end = tl.load(slots + row).to(tl.int64), tl.load(ends + row)
    end = tl.where((slot >= 0) & (slot < slot_count) & (end <= capacity), end, 0)

    indices, dims = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDTH)
    token, head = indices // group, kv_head * group + indices % group
    in_head = (dims < HEAD_DIM)[None, :]
    is_query = (token < tokens)[:, None] & in_head
    offsets = row * query_row + token.to(tl.int64) * query_token + head * query_head
    q = tl.load(query + offsets[:, None] + dims[None, :], is_query, other=0.0)

    # The keys that the tile sees, and this split's share of them.
    positions = end - tokens + token
    earliest = end - tokens + tile * QUERIES // group
    latest = tl.minimum(end - tokens + (tile * QUERIES + QUERIES - 1) // group, end - 1)
    first = tl.maximum(earliest - window + 1, 0)
    share = (tl.maximum(latest + 1 - first, 0) + splits * KEYS - 1) // (splits * KEYS) * KEYS
    first += split * share
    last = tl.minimum(first + share, latest + 1)

    steps = tl.arange(0, KEYS)
    keys += slot * key_slot + kv_head * key_head + first.to(tl.int64) * key_token
    values += slot * value_slot + kv_head * value_head + first.to(tl.int64) * value_token
    peak = tl.full((QUERIES,), -1e30, tl.float32)  # finite, so that a query that sees nothing gives no NaN
    total = tl.full((QUERIES,), 0, tl.float32)
    weighted = tl.full((QUERIES, WIDTH), 0, tl.float32)
    for start in range(first, last, KEYS):
        is_filled = (start + steps < last)[:, None] & in_head
        k = tl.load(keys + (steps[:, None] * key_token + dims[None, :]), is_filled, other=0.0)
        v = tl.load(values + (steps[:, None] * value_token + dims[None, :]), is_filled, other=0.0)
        scores = dot(q, tl.trans(k), None)
        scores = tanh(scores * (scale / cap)) * (cap * LOG2_E) if IS_CAPPED else scores * (scale * LOG2_E)
        if (start + KEYS - 1 > earliest) | (start <= latest - window):  # only tiles at the edges hide anything
            age = positions[:, None] - (start + steps)[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = dot(weights.to(v.dtype), v, weighted * decay[:, None])
        peak = new_peak
        keys += KEYS * key_token
        values += KEYS * value_token

    total = tl.where(total == 0, 1.0, total)
    weighted *= (1 / total)[:, None]
    place = (row * tokens + token) * (kv_heads * group) + head
    if splits == 1:
        tl.store(out + place[:, None] * HEAD_DIM + dims[None, :], weighted.to(out.dtype.element_ty), is_query)
    else:
        part = place * splits + split
        tl.store(parts + part[:, None] * HEAD_DIM + dims[None, :], weighted, is_query)
        tl.store(log_sums + part, peak + tl.log2(total), token < tokens)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts, log_sums, out, splits,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAPS)
    place, each, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None], tl.arange(0, WIDTH)[None, :]
    part = place * splits + each
    logs = tl.load(log_sums + part, each < splits, other=-float("inf"))
    averages = tl.load(parts + part * HEAD_DIM + dims, (each < splits) & (dims < HEAD_DIM), other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
    merged = tl.sum(averages * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(out + place * HEAD_DIM + dims, merged.to(out.dtype.element_ty), dims < HEAD_DIM)
