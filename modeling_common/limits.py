"""Bounds far above any real model, so that a damaged config fails at once instead of exhausting memory."""

from typing import Any

MAX_LAYERS = 2**10
MAX_HEAD_DIM = 2**12
MAX_PARAMETERS = 2**42
MAX_CACHE_LEN = 2**26
MAX_CACHE_BYTES = 2**40


def describe_bytes(count: int) -> str:
    return f"{count:,} bytes ({count // 2**30:,} GiB)"


def require_int(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
