"""The tensors of a checkpoint's safetensors files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..files.gguf_file import refuse_lfs_pointer
from ..files.source import Source
from ..weights import FORMATS
from .stored import Stored

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
STRAY = re.compile(r"rotary_emb\.inv_freq$")  # Llama-2-era files saved these buffers


def list_tensors(source: Source) -> dict[str, Stored]:
    """By the model's names for them. It reads only the files' headers."""
    stored: dict[str, Stored] = {}
    paths: dict[str, Path] = {}
    for path in find_files(source):
        with _open(path) as file:
            formats = file.metadata() or {}
            for key in file.keys():  # noqa: SIM118  (not a dictionary)
                name = f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key
                if name in stored:
                    raise ValueError(f"The tensor {name} is stored twice, in {paths[name]} and {path}.")
                if not STRAY.search(key):
                    stored[name], paths[name] = _describe(path, key, file.get_slice(key), formats.get(key)), path
    return stored


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Copies of all of them, which don't depend on the file afterwards."""
    with _open(path) as file:
        return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118  (not a dictionary)


def _describe(path: Path, key: str, view: Any, format_name: str | None) -> Stored:
    """A quantised matrix is stored as bytes, and the file's metadata names its format under the matrix's own key."""
    shape, kind, open_view = tuple(view.get_shape()), view.get_dtype(), partial(_open_view, path, key)
    if kind != "U8" or format_name is None:
        return Stored(shape, kind, open_view)
    if (format := FORMATS.get(format_name)) is None:
        raise ValueError(f"{path} stores {key} in the unknown format {format_name!r}. Upgrade this library.")
    if len(shape) != 2 or shape[1] % format.block_bytes:
        raise ValueError(f"{path} is damaged: {key} has the shape {shape}, which is not rows of {format.name} blocks.")
    return Stored((shape[0], shape[1] // format.block_bytes * format.block_size), format.name, open_view, format)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from error


@contextmanager
def _open_view(path: Path, key: str) -> Iterator[Any]:
    with _open(path) as file:
        yield file.get_slice(key)


def find_files(source: Source) -> list[Path]:
    """The single file, or the index's shards. Other .safetensors files in the folder may be in other formats."""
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
