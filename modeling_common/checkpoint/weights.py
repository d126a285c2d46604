"""Reads a checkpoint's safetensors files into a model that was built on the meta device."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..files.source import ADAPTER_FILE, Source
from ..support import aliases
from ..weights.memory import allocate

if TYPE_CHECKING:
    from ..causal_lm import CausalLM

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
STRAY = re.compile(r"rotary_emb\.inv_freq$")  # Llama-2-era files saved these buffers
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        with path.open("rb") as raw:
            is_pointer = raw.read(23) == b"version https://git-lfs"
        if is_pointer:
            raise ValueError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` in its folder.") from error
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from error


def _find_files(source: Source) -> list[Path]:
    """Never by glob: other formats share the .safetensors ending."""
    if path := source.find(SINGLE_FILE):
        return [path]
    index = source.read_json(INDEX_FILE)
    if index is None:
        raise FileNotFoundError(source.explain_missing(f"{SINGLE_FILE} or {INDEX_FILE}"))
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{INDEX_FILE} of {source.name} has no weight_map from tensors to files.")
    names = sorted(set(weight_map.values()))
    for name in names:
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:  # it splits on either slash
            raise ValueError(f"{INDEX_FILE} of {source.name} points outside its folder, at {name}.")
    paths = []
    for name in names:
        if (path := source.find(name)) is None:
            raise FileNotFoundError(f"{source.name} lacks the shard {name}, which its index lists. Download it again.")
        paths.append(path)
    return paths


def list_tensors(source: Source) -> dict[str, Stored]:
    """By the model's names for them. It reads only the files' headers."""
    stored: dict[str, Stored] = {}
    for path in _find_files(source):
        with _open(path) as file:
            for key in file.keys():  # noqa: SIM118  (not a dictionary)
                name = f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key
                if name in stored:
                    raise ValueError(f"The tensor {name} is stored twice, in {stored[name].path} and {path}.")
                if not STRAY.search(key):
                    view = file.get_slice(key)
                    stored[name] = Stored(path, key, tuple(view.get_shape()), view.get_dtype())
    if source.find(ADAPTER_FILE):
        warnings.warn(
            f"{source.name} also holds a peft adapter, which is not applied. Use peft.PeftModel.from_pretrained.",
            stacklevel=4,
        )
    return stored


def match_tensors(model: "CausalLM", stored: dict[str, Stored]) -> dict[str, Stored]:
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
        f"quantised (instead, {aliases.QUANTISE})": [
            f"{name} ({tensor.dtype})" for name, tensor in stored.items() if tensor.dtype not in DTYPES
        ],
    }
    if report := [f"Tensors {problem}: {_list_some(names)}." for problem, names in problems.items() if names]:
        raise ValueError(f"{model.name_or_path} does not fit {type(model).__name__}. {' '.join(report)}")
    return stored


def _list_some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def read_whole(name: str, view: Any) -> Tensor:
    return view[...]


def read_weights(
    model: "CausalLM",
    stored: dict[str, Stored],
    device: torch.device,
    dtype: torch.dtype,
    read: Callable[[str, Any], Tensor] = read_whole,
) -> None:
    """Copies each tensor out of its file, so that the model doesn't depend on the file afterwards.

    A file is mapped for one tensor at a time and the largest go first, so the peak is hardly more than the weights.
    """
    names = sorted(stored, key=lambda name: -math.prod(stored[name].shape))
    empties = allocate(
        [read(name, torch.empty(stored[name].shape, device="meta")).shape for name in names], device, dtype
    )
    for name in names:
        with _open(stored[name].path) as file:
            weight = empties.pop(0).copy_(read(name, file.get_slice(stored[name].key)))
        if name in (EMBEDDING, HEAD) and model.config.tie_word_embeddings and not _other_table(model, name).is_meta:
            if torch.equal(weight, _other_table(model, name)):
                model.lm_head.weight = model.model.embed_tokens.weight = _other_table(model, name)
                continue
            warnings.warn(
                f"The config ties {HEAD} to the embeddings, but it is stored and differs. Using it.", stacklevel=4
            )
            model.config.tie_word_embeddings = False
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(weight))
    model.tie_weights()


def _other_table(model: "CausalLM", name: str) -> nn.Parameter:
    return model.get_parameter(HEAD if name == EMBEDDING else EMBEDDING)
