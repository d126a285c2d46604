"""Turns queries and keys by their positions, and holds the rules of the rope types that depend on length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..support.value_checks import Checks
from .frequencies import RopeConfig, frequencies_of, original_length


@dataclass
class Rotation:
    """The angles of one step's tokens. Dimension i of a head turns with dimension i + rotary_dim / 2."""

    cos: Tensor  # (batch, tokens, 1, rotary_dim), float32
    sin: Tensor  # the same, with the first half negated
    was_used: bool = False  # lets a chunk notice a layer that turned its keys and never stored them

    def __call__(self, x: Tensor) -> Tensor:
        """x: (batch, tokens, heads, head_dim). Dimensions past rotary_dim pass through."""
        self.was_used = True
        if (kernels := dispatch.kernels_for(x)) is not None:
            return kernels.rotate(x, self.cos, self.sin)
        width = self.cos.shape[-1]
        swapped = torch.cat((x[..., width // 2 : width], x[..., : width // 2]), dim=-1)
        turned = (x[..., :width] * self.cos + swapped * self.sin).to(x.dtype)
        return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), dim=-1)


class Rope(nn.Module):
    """LongRoPE has a short and a long table of frequencies. All of a sequence's keys are turned by the same one."""

    frequencies: Tensor  # (tables, rotary_dim); the first half is negated, which gives `Rotation.sin` its signs

    def __init__(self, config: RopeConfig) -> None:
        super().__init__()
        kind = config.rope_parameters["rope_type"]
        self._exact_frequencies, self.magnitude = frequencies_of(config)
        # LongRoPE changes table when a sequence grows past this length.
        self.threshold = original_length(config) if kind == "longrope" else None
        # Past this length dynamic rope changes every key's rotation at every step, which no cache can follow.
        self.max_length = config.max_position_embeddings if kind == "dynamic" else None
        self.place(torch.get_default_device())

    def place(self, device: torch.device) -> None:
        if not hasattr(self, "frequencies") or self.frequencies.device != device:
            signed = torch.cat((-self._exact_frequencies, self._exact_frequencies), dim=-1)
            self.register_buffer("frequencies", signed.to(device), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Rope":
        self.place(fn(self.frequencies).device)  # follow `to(device)`, but never round to `to(dtype)`
        return self

    def forward(self, positions: Tensor, long_table: Tensor | None) -> Rotation:
        """positions: (batch, tokens). long_table: booleans of that shape, or (batch, 1)."""
        frequencies = self.frequencies if long_table is None else self.frequencies[long_table.long()][:, :, None]
        angles = positions[:, :, None, None].float() * frequencies
        if self.magnitude == 1:
            return Rotation(angles.cos(), angles.sin())
        return Rotation(angles.cos() * self.magnitude, angles.sin() * self.magnitude)

    def takes_long_table(self, length: Any, pinned: str | None) -> Any:
        """For a sequence of `length` tokens, or for each of a tensor of lengths. `pinned` is a `rope_table`."""
        if self.threshold is None or pinned == "short":
            return length < 0
        return length > (-1 if pinned == "long" else self.threshold)

    def require_same_table(self, held: Tensor, wanted: Tensor, is_empty: Tensor, checks: Checks) -> None:
        """For callers that can't recompute a sequence. Each argument has an entry for each row."""
        checks.require(
            lambda: is_empty | (wanted == held),
            lambda: (
                f"A row crosses LongRoPE's threshold of {self.threshold} tokens, where its cached keys stop being "
                'valid. Reset the cache and feed the whole sequence, as generate does, or pin rope_table="short" or '
                '"long".'
            ),
        )

    def serves(self, length: Any) -> Any:
        return self.max_length is None or length <= self.max_length

    def explain_limit(self) -> str:
        return f"Dynamic rope is served only up to max_position_embeddings ({self.max_length} tokens)."
