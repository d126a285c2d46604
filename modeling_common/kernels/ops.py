"""The kernels as functions of tensors. Each checks its arguments before a pointer crosses."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor, nn

from ..graphs import is_exporting
from . import library
from .library import Kernel, launch

P = ParamSpec("P")
ACTIVATIONS = ("silu", "gelu_tanh")  # in the order of csrc/launch.h
PLAIN_TYPES = (Tensor, nn.Parameter)  # quantised and distributed tensors are subclasses


def serve(*tensors: Tensor | None) -> bool:
    """Whether a kernel may stand in for torch's operators on these tensors, with nothing lost."""
    first = tensors[0]
    if first is None or not first.is_cpu or not library.AVAILABLE or first.dtype not in library.DTYPES:
        return False
    differentiating = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.dtype is not first.dtype
            or not tensor.is_cpu
            or tensor.layout is not torch.strided
            or (differentiating and tensor.requires_grad)
        ):
            return False
    return not (torch.is_autocast_enabled("cpu") or is_transformed())


def is_transformed() -> bool:
    """Export, vmap and forward-mode gradients understand only torch's own operators."""
    if torch.compiler.is_compiling():
        return is_exporting()
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether something other than our own recorder is watching operators, and would miss a raw launch."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and library.thread_state.recorder is None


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


def _output(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    with torch._C._DisableTorchDispatch():  # a tape has no use for it, and watching is most of what recording costs
        return like.new_empty(shape)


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


def _slots(x: Tensor) -> tuple[Tensor | int, ...]:
    """`Heads` of csrc/launch.h, from a cache's (batch, heads, slots, head_dim)."""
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


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, ends: Tensor, counts: Tensor) -> None:
    """Writes the last counts[b] tokens of key and value (batch, tokens, heads, head_dim) just before slot ends[b]."""
    batch, tokens, heads, head_dim = key.shape
    slots = keys.shape[2]
    fits = (
        key.shape == value.shape
        and keys.shape == values.shape == (batch, heads, slots, head_dim)
        and keys.stride(3) == values.stride(3) == 1
        and _is_dense(ends, torch.int32, batch)
        and _is_dense(counts, torch.int32, batch)
    )
    _check("store", fits, key, value, keys, values)
    tensors = (*_heads(key), *_heads(value), *_slots(keys), *_slots(values), ends, counts)
    launch(Kernel.STORE, key.dtype, *tensors, batch, tokens, heads, head_dim, slots)


@_operator()
def attend(query: Tensor, keys: Tensor, values: Tensor, ends: Tensor, scale: float, window: int, cap: float) -> Tensor:
    """Causal attention, where row b's last query is the token in slot ends[b] - 1. A window or cap of 0 is none."""
    batch, tokens, heads, head_dim = query.shape
    _, kv_heads, slots, _ = keys.shape
    fits = (
        keys.shape == values.shape == (batch, kv_heads, slots, head_dim)
        and kv_heads > 0
        and heads % kv_heads == 0
        and _is_dense(ends, torch.int32, batch)
        and window >= 0
    )
    _check("attend", fits, query, keys, values)
    out = _output(query, query.shape)
    if out.numel():
        tensors = (*_heads(query), *_slots(keys), *_slots(values), ends, out)
        sizes = (batch, tokens, heads, kv_heads, head_dim, slots, window)
        launch(Kernel.ATTEND, query.dtype, *tensors, *sizes, floats=(scale, cap))
    return out
