"""Compares a kernel with eager attention on a tiny input before it is trusted."""

import functools

import torch

from . import eager
from .interface import AttentionSpec, Backend, Needs, Span

SLOTS, ENDS, LONGEST_WINDOW = 64, (53, 5), 24
TOLERANCE = 0.1  # outputs are of size 1. Rounding moves them by 0.03; a dropped window or cap, by 1


def mismatch(backend: Backend, needs: Needs) -> str | None:
    """How the kernel went wrong, or None."""
    for window in needs.windows:
        if found := _probe(backend, needs.device, needs.dtype, needs.head_dim, window, needs.softcap):
            return found
    return None


@functools.cache
def _probe(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int, window: int | None, softcap: float | None
) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, head_dim, generator=generator, device="cpu").to(device, dtype)

    # Scores large enough to reach the cap, and a window short enough to hide keys.
    spec = AttentionSpec(0, (softcap or 3.0) * head_dim**-0.5, window and min(window, LONGEST_WINDOW), softcap)
    ends = torch.tensor(ENDS, dtype=torch.int32, device=device)
    keys, values = draw(len(ENDS), 2, SLOTS), draw(len(ENDS), 2, SLOTS)
    for tokens, heads in ((1, 2), (1, 8), (min(ENDS), 8)):
        query = draw(len(ENDS), tokens, heads)
        with torch.autocast(device.type, enabled=False):
            expected = eager.attend(query.float(), keys.float(), values.float(), Span(ends), spec)
            try:
                actual = backend.attend(query, keys, values, Span(ends), spec)
            except torch.OutOfMemoryError:  # says nothing about the kernel, and must not be remembered
                raise
            except (RuntimeError, TypeError) as error:
                return f"its probe failed ({error})"
        error_size = float((actual - expected).abs().max())
        if not error_size < TOLERANCE:
            return f"its probe differs from eager by {error_size:.2g} ({window=}, {softcap=}, {head_dim=}, {dtype})"
    return None
