"""What a size or an argument must be, and the errors that say so."""

import difflib
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

# Far above any real model, so that a damaged config fails at once instead of exhausting memory.
MAX_LAYERS = 2**10
MAX_HEAD_DIM = 2**12
MAX_PARAMETERS = 2**42
MAX_CACHE_LEN = 2**26
MAX_CACHE_BYTES = 2**40


def describe_bytes(count: int) -> str:
    return f"{count:,} bytes ({count // 2**30:,} GiB)"


def refuse(name: str, alternative: str) -> NoReturn:
    raise ValueError(f"{name} is not supported: {alternative}.")


def refuse_unknown(caller: str, name: str, known: Iterable[str]) -> NoReturn:
    close = difflib.get_close_matches(name, list(known), n=1)
    raise TypeError(f"{caller} has no argument {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))


def require_int(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def require_instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        package = kind.__module__.partition(".")[0]
        raise TypeError(f"{name} must be a {kind.__name__} from {package}, not a {kind_of(value)}.")


def require_indices(name: str, value: Any) -> None:
    require_instance(name, value, torch.Tensor)
    if value.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must hold int64 or int32, not {value.dtype}.")


def kind_of(value: Any) -> str:
    """With its module, since transformers' classes have the same names as ours."""
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
