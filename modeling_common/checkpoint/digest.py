"""Tells one checkpoint from another by what its files hold, wherever they lie."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..files.source import Source
from .safetensors_files import find_files


def digests(source: Source) -> list[str]:
    """The SHA-256 of each file of the weights and the configs."""
    if source.gguf:
        paths = sorted({tensor.path for tensor in source.gguf.tensors.values()})
    else:
        paths = [*filter(None, map(source.find, ("config.json", "generation_config.json"))), *find_files(source)]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_sha256, paths))


def _sha256(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the hub's cache keeps a large file under its SHA-256
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()
