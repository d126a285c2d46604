"""Which tensors a model holds quantised: those that are stored so, or those that `quantize=` asks for."""

import math
import warnings
from collections import Counter

import torch
from torch import nn

from ..files.file_tensor import FLOATS
from ..layers import Embedding, Linear
from ..weights import FORMATS, Format
from .stored import Stored
from .weights import EMBEDDING, HEAD, list_some

CHOICES = tuple(name for name, format in FORMATS.items() if format.quantize)
TABLE_FORMAT = "q8_0"  # for the embedding and the head, where four bits would cost more quality than anywhere else


def check_choice(quantize: object) -> None:
    if quantize is not None and quantize not in CHOICES:
        raise ValueError(
            f"quantize must be {' or '.join(map(repr, CHOICES))}, not {quantize!r}. For other types, load a GGUF file."
        )


def is_stored_quantized(stored: dict[str, Stored]) -> bool:
    return any(tensor.kind not in FLOATS for tensor in stored.values())


def choose_formats(model: nn.Module, stored: dict[str, Stored], quantize: str | None) -> dict[str, Format]:
    if quantize is None:
        return {name: tensor.format for name, tensor in stored.items() if tensor.format}
    if is_stored_quantized(stored):
        raise ValueError(f"{model.name_or_path} is quantised already. Leave quantize out, or load its original.")
    layers = [path for path, module in model.named_modules() if isinstance(module, Linear | Embedding)]
    names = [name for path in layers if (name := f"{path}.weight") in stored]
    formats = {name: FORMATS[TABLE_FORMAT if name in (EMBEDDING, HEAD) else quantize] for name in names}
    if misfits := [name for name, format in formats.items() if stored[name].shape[1] % format.block_size]:
        warnings.warn(
            f"These stay unquantised, because {quantize} needs rows of a multiple of "
            f"{FORMATS[quantize].block_size} weights: {list_some(misfits)}.",
            stacklevel=4,
        )
    return {name: format for name, format in formats.items() if name not in misfits}


def warn_of_expansion(name: str, stored: dict[str, Stored], dtype: torch.dtype) -> None:
    if not (expanded := [tensor for tensor in stored.values() if tensor.expanded_from_bytes]):
        return
    kinds = ", ".join(f"{count} in {kind}" for kind, count in Counter(tensor.kind for tensor in expanded).items())
    before = sum(tensor.expanded_from_bytes for tensor in expanded)
    after = sum(math.prod(tensor.shape) for tensor in expanded) * dtype.itemsize
    warnings.warn(
        f"{name} has tensors that can't stay quantised ({kinds}). Expanded to {str(dtype).removeprefix('torch.')}, "
        f"they take {after / 1e6:,.1f} MB in place of {before / 1e6:,.1f} MB, and are as slow as unquantised ones. "
        + ('dtype="bfloat16" halves that. ' if dtype == torch.float32 else "")
        + f"These types stay quantised: {', '.join(FORMATS)}.",
        stacklevel=4,
    )
