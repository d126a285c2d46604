"""Reads a checkpoint's tensors into a model that was built on the meta device."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..files.file_tensor import FLOATS
from ..files.source import Source
from ..step.model import EMBEDDING, HEAD, LanguageModel
from ..support import aliases
from ..support.torch_internals import mark_as_parameter
from ..weights import Format, QuantizedWeight
from ..weights.formats.format import pieces
from ..weights.memory import allocate
from . import gguf_files, safetensors_files
from .stored import Stored

QUANTIZING_COPIES = 8  # quantising makes about this many float copies of a piece, so its pieces are smaller
ReadShare = Callable[[str, Any], Tensor]  # from a tensor and its name, the part that this process holds


def list_tensors(source: Source) -> dict[str, Stored]:
    return gguf_files.list_tensors(source.gguf) if source.gguf else safetensors_files.list_tensors(source)


def match_tensors(model: LanguageModel, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Checks names, shapes and dtypes against the model's, and returns what to read."""
    expected = {name: tuple(tensor.shape) for name, tensor in model.named_parameters(remove_duplicate=False)}
    stored = dict(stored)
    if model.config.tie_word_embeddings:
        if EMBEDDING not in stored and HEAD in stored:
            stored[EMBEDDING] = stored.pop(HEAD)
        if HEAD not in stored:
            del expected[HEAD]
    problems = {
        "missing": [name for name in expected if name not in stored],
        "unexpected": [name for name in stored if name not in expected],
        "of the wrong shape": [
            f"{name} (stored as {stored[name].shape}, but the config makes it {shape})"
            for name, shape in expected.items()
            if name in stored and stored[name].shape != shape
        ],
        f"quantised by another library (instead, {aliases.QUANTISE})": [
            f"{name} ({tensor.kind})"
            for name, tensor in stored.items()
            if not (tensor.kind in FLOATS or tensor.format or tensor.expanded_from_bytes)
        ],
    }
    if report := [f"Tensors {problem}: {list_some(names)}." for problem, names in problems.items() if names]:
        raise ValueError(f"{model.name_or_path} does not fit {type(model).__name__}. {' '.join(report)}")
    return stored


def list_some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def read_weights(
    model: LanguageModel,
    stored: dict[str, Stored],
    formats: dict[str, Format],
    device: torch.device,
    dtype: torch.dtype,
    read_share: ReadShare | None = None,
) -> None:
    """Copies each tensor out of its file, so that the model doesn't depend on the file afterwards.

    Those in `formats` are held quantised. The largest go first, while the others' memory is still untouched.
    So the peak is hardly more than the weights.
    """
    shapes = {name: torch.Size(tensor.shape) for name, tensor in stored.items() if name not in formats}
    if read_share:
        shapes = {name: read_share(name, torch.empty(shape, device="meta")).shape for name, shape in shapes.items()}
    matrices = [(format, stored[name].shape) for name, format in formats.items()]
    empties = dict(zip(shapes, allocate([*shapes.values()], device, dtype), strict=True))
    empties |= zip(formats, QuantizedWeight.allocate(matrices, device, dtype), strict=True)

    for name in sorted(stored, key=lambda name: -math.prod(stored[name].shape)):
        weight = empties.pop(name)
        if read_share:
            weight.copy_(read_share(name, stored[name]))
        else:
            _fill(weight, stored[name])
        if name in (EMBEDDING, HEAD) and model.config.tie_word_embeddings and not _other_table(model, name).is_meta:
            if _are_equal(weight, _other_table(model, name)):
                model.lm_head.weight = model.model.embed_tokens.weight = _other_table(model, name)
                continue
            warnings.warn(
                f"The config ties {HEAD} to the embeddings, but it is stored and differs. Using it.", stacklevel=4
            )
            model.config.tie_word_embeddings = False
        owner, _, attribute = name.rpartition(".")
        parameter = mark_as_parameter(weight) if name in formats else nn.Parameter(weight)
        setattr(model.get_submodule(owner), attribute, parameter)
    model.tie_weights()


def _fill(weight: Tensor, stored: Stored) -> None:
    """A few rows at a time, so that a matrix is never whole in a wider type than the model keeps it in."""
    if weight.dim() < 2:
        weight.copy_(stored[...])
        return
    is_quantizing = isinstance(weight, QuantizedWeight) and stored.format is None
    for rows in pieces(len(weight), math.prod(weight.shape[1:]) * (QUANTIZING_COPIES if is_quantizing else 1)):
        if not isinstance(weight, QuantizedWeight):
            weight[rows] = stored[rows]
        else:
            weight.fill(weight.format.to_blocks(stored[rows]) if is_quantizing else stored[rows], rows.start)


def _other_table(model: LanguageModel, name: str) -> nn.Parameter:
    return model.get_parameter(HEAD if name == EMBEDDING else EMBEDDING)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):  # without expanding them
        return first.format == second.format and torch.equal(first.blocks, second.blocks)
    return torch.equal(first, second)
