"""What `Linear` and `Embedding` compute with a quantised weight."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import dispatch
from ..kernels.cpu import ops
from .formats import Format
from .formats.format import pieces
from .quantized import QuantizedWeight, select_rows


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs:
        raise ValueError(f"A layer with {inputs} inputs can't take a tensor of shape {tuple(x.shape)}.")
    name = weight.format.name
    if name in ops.QUANTIZED_FORMATS and dispatch.kernels_for(x, bias) is ops:
        return ops.quantized_linear(x, weight.blocks, name, outputs, bias)
    gpu = dispatch.gpu_kernels_for(x, bias)
    if gpu is not None and weight.device == x.device and gpu.reads(blocks := weight.to_blocks(), weight.format):
        return gpu.multiply_blocks(x, blocks, weight.format, bias)
    product = _ExpandedProduct.apply(x, weight.blocks, weight.format, outputs)
    return product if bias is None else product + bias.to(product.dtype)


def embedding(input_ids: Tensor, weight: QuantizedWeight) -> Tensor:
    rows = select_rows(weight.blocks, weight.format, input_ids.flatten())
    return weight.format.to_floats(rows).to(weight.dtype).view(*input_ids.shape, weight.shape[1])


class _ExpandedProduct(torch.autograd.Function):
    """x . weight^T, a piece of the weight at a time. The backward pass expands it again, so no piece is kept."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, blocks: Tensor, format: Format, outputs: int) -> Tensor:
        expanded = _expand_pieces(blocks, format, outputs, x.shape[-1], x.dtype)
        return torch.cat([F.linear(x, weights) for _, weights in expanded], dim=-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, blocks, ctx.format, _ = inputs
        ctx.inputs = x.shape[-1]
        ctx.save_for_backward(blocks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (blocks,) = ctx.saved_tensors
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.new_zeros(*gradient.shape[:-1], ctx.inputs, dtype=wide)
        for piece, weights in _expand_pieces(blocks, ctx.format, gradient.shape[-1], ctx.inputs, gradient.dtype):
            total = total + gradient[..., piece] @ weights
        return total.to(gradient.dtype), None, None, None


def _expand_pieces(
    blocks: Tensor, format: Format, rows: int, columns: int, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor]]:
    for piece in pieces(rows, columns):
        yield piece, format.to_floats(select_rows(blocks, format, piece)).to(dtype)
