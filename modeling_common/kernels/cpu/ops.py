"""The kernels as functions of tensors. Each checks its arguments before a pointer crosses."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from ...support.torch_internals import is_watched, unwatched
from . import library
from .interleaving import LAYOUTS
from .library import Kernel, launch

P = ParamSpec("P")
ACTIVATIONS = ("silu", "gelu_tanh")  # in the order of csrc/launch.h
QUANTIZED_FORMATS = tuple(LAYOUTS)


def is_traced() -> bool:
    """Whether something other than our own recorder is watching operators, and would miss a raw launch."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return is_watched() and library.thread_state.recorder is None


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _operator(fake: Callable[..., Tensor] = _like_first) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Makes a kernel a custom operator when it is traced. Otherwise it is called directly, which is far cheaper."""

    def register(kernel: Callable[P, Tensor]) -> Callable[P, Tensor]:
        operator = torch.library.custom_op(f"fa_models::{kernel.__name__}", kernel, mutates_args=())
        operator.register_fake(fake)

        @functools.wraps(kernel)
        def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            return operator(*args, **kwargs) if is_traced() else kernel(*args, **kwargs)

        return call

    return register


def _check(kernel: str, shapes_fit: bool, first: Tensor, *others: Tensor | None) -> None:
    fits = shapes_fit and first.is_cpu and first.dtype in library.DTYPES
    for other in others:
        fits = fits and (other is None or (other.is_cpu and other.dtype is first.dtype))
    if not fits:
        given = ", ".join(f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in (first, *others) if t is not None)
        raise ValueError(f"The {kernel} kernel can't take these tensors: {given}.")


def _output(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    with unwatched():  # a tape has no use for it, and watching is most of what recording costs
        return like.new_empty(shape, dtype=dtype)


def _is_dense(x: Tensor, dtype: torch.dtype, *shape: int) -> bool:
    return x.is_cpu and x.dtype is dtype and x.shape == shape and x.is_contiguous()


def _rows(x: Tensor) -> tuple[Tensor, int]:
    """`Rows` of csrc/launch.h: a view where one is possible, else a copy."""
    if x.is_contiguous():
        return x, x.shape[-1]
    rows = x.reshape(-1, x.shape[-1])
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else _rows(rows.contiguous())


def _heads(x: Tensor) -> tuple[Tensor | int, ...]:
    """`Heads` of csrc/launch.h, from (batch, tokens, heads, head_dim)."""
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3]


def _cached(x: Tensor) -> tuple[Tensor | int, ...]:
    """`Heads` of csrc/launch.h, from a cache's (slots, heads, capacity, head_dim)."""
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(2), x.stride(1)


@_operator(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    _check("linear", x.shape[-1] == inputs > 0 and (bias is None or bias.shape == (outputs,)), x, weight, bias)
    out = _output(x, (*x.shape[:-1], outputs))
    if out.numel():
        bias = None if bias is None else bias.contiguous()
        launch(Kernel.LINEAR, x.dtype, *_rows(x), weight.contiguous(), bias, out, x.numel() // inputs, inputs, outputs)
    return out


@_operator(lambda x, blocks, format_name, outputs, bias: x.new_empty(*x.shape[:-1], outputs))
def quantized_linear(x: Tensor, blocks: Tensor, format_name: str, outputs: int, bias: Tensor | None) -> Tensor:
    """`linear` with a weight in the order of interleaving.py. Each token of x is rounded to 8 bits on the way."""
    layout, inputs = LAYOUTS[format_name], x.shape[-1]
    fits = (
        inputs > 0
        and inputs % layout.block_size == 0
        and _is_dense(blocks, torch.uint8, *layout.shape(outputs, inputs))
        and (bias is None or bias.shape == (outputs,))
    )
    _check(f"{format_name} linear", fits, x, bias)
    out = _output(x, (*x.shape[:-1], outputs))
    if out.numel():
        tensors = (*_rows(x), blocks, None if bias is None else bias.contiguous(), out)
        sizes = (x.numel() // inputs, inputs, outputs)
        launch(Kernel.QUANTIZED_LINEAR, x.dtype, *tensors, *sizes, QUANTIZED_FORMATS.index(format_name))
    return out


@_operator()
def rms_norm(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    width = x.shape[-1]
    _check("rms_norm", width > 0 and weight.shape == (width,), x, weight)
    out = _output(x, x.shape)
    fields = (*_rows(x), weight.contiguous(), out, x.numel() // width, width)
    launch(Kernel.RMS_NORM, x.dtype, *fields, floats=(eps, weight_offset))
    return out


def _binary(kernel: Kernel, left: Tensor, right: Tensor, activation: int = 0) -> Tensor:
    width = left.shape[-1]
    _check(kernel.name.lower(), width > 0 and left.shape == right.shape, left, right)
    out = _output(left, left.shape)
    launch(kernel, left.dtype, *_rows(left), *_rows(right), out, left.numel() // width, width, activation)
    return out


@_operator()
def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    """activation(gates) * values."""
    return _binary(Kernel.GATE, gates, values, ACTIVATIONS.index(activation))


def add(left: Tensor, right: Tensor) -> Tensor:
    """Exists so that a residual connection doesn't interrupt a recorded step."""
    return _binary(Kernel.ADD, left, right)


def scale(x: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """x * factor in `dtype`. Like `add`, it keeps an adapter's casts from interrupting a recorded step."""
    _check("scale", dtype in library.DTYPES, x)
    out = _output(x, x.shape, dtype)
    launch(Kernel.SCALE, x.dtype, x.contiguous(), out, x.numel(), library.DTYPES[dtype], floats=(factor,))
    return out


@_operator()
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of x (batch, tokens, heads, head_dim), with the tables of `rope.Rotation`."""
    batch, tokens, heads, head_dim = x.shape
    width = cos.shape[-1]
    tables_fit = all(_is_dense(table, torch.float32, batch, tokens, 1, width) for table in (cos, sin))
    _check("rotate", tables_fit and width <= head_dim and width % 2 == 0, x)
    out = _output(x, x.shape)
    launch(Kernel.ROTATE, x.dtype, *_heads(x), cos, sin, out, batch, tokens, heads, head_dim, width)
    return out


def _are_rows_of(keys: Tensor, batch: int, ends: Tensor, slots: Tensor | None, counts: Tensor | None = None) -> bool:
    """The kernel checks the values, which change from one replay to the next."""
    are_dense = all(x is None or _is_dense(x, torch.int32, batch) for x in (ends, slots, counts))
    return are_dense and (slots is not None or len(keys) == batch)


def store(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, ends: Tensor, slots: Tensor | None, counts: Tensor | None
) -> None:
    """Writes key and value (batch, tokens, heads, head_dim) to the cache. Row b ends at ends[b], in slot slots[b].

    With `counts`, only the last counts[b] tokens of row b are written.
    """
    batch, tokens, heads, head_dim = key.shape
    slot_count, _, capacity, _ = keys.shape
    fits = (
        key.shape == value.shape
        and keys.shape == values.shape == (slot_count, heads, capacity, head_dim)
        and keys.stride(3) == values.stride(3) == 1
        and _are_rows_of(keys, batch, ends, slots, counts)
    )
    _check("store", fits, key, value, keys, values)
    tensors = (*_heads(key), *_heads(value), *_cached(keys), *_cached(values), ends, slots, counts)
    launch(Kernel.STORE, key.dtype, *tensors, batch, tokens, heads, head_dim, slot_count, capacity)


@_operator()
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    slots: Tensor | None,
    scale: float,
    window: int,
    cap: float,
) -> Tensor:
    """Row b's last query is token ends[b] - 1 of slot slots[b]. A window or a cap of 0 is none."""
    batch, tokens, heads, head_dim = query.shape
    slot_count, kv_heads, capacity, _ = keys.shape
    fits = (
        keys.shape == values.shape == (slot_count, kv_heads, capacity, head_dim)
        and kv_heads > 0
        and heads % kv_heads == 0
        and _are_rows_of(keys, batch, ends, slots)
        and window >= 0
    )
    _check("attend", fits, query, keys, values)
    out = _output(query, query.shape)
    if out.numel():
        tensors = (*_heads(query), *_cached(keys), *_cached(values), ends, slots, out)
        sizes = (batch, tokens, heads, kv_heads, head_dim, slot_count, capacity, window)
        launch(Kernel.ATTEND, query.dtype, *tensors, *sizes, floats=(scale, cap))
    return out
