"""A tensor as a checkpoint stores it, in whichever kind of file."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ..weights import Format


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]  # of the values that it stands for
    kind: str  # the file's name for its type, such as "BF16" or "Q4_K"
    # Gives a view, which reads the part that it is indexed with: blocks if there is a `format`, else floats.
    open: Callable[[], AbstractContextManager[Any]]
    format: Format | None = None
    expanded_from_bytes: int = 0  # its size in the file, if it is quantised in a way that no format can hold
