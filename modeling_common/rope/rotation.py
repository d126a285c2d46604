"""Turns queries and keys by their positions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from .frequencies import RopeConfig, frequencies_of, original_length


@dataclass
class Rotation:
    """The angles of one forward's tokens. Dimension i of a head turns with dimension i + rotary_dim / 2."""

    cos: Tensor  # (batch, tokens, 1, rotary_dim), float32
    sin: Tensor  # the same, with the first half negated

    def __call__(self, x: Tensor) -> Tensor:
        """x: (batch, tokens, heads, head_dim). Dimensions past rotary_dim pass through."""
        if (kernels := dispatch.kernels_for(x)) is not None:
            return kernels.rotate(x, self.cos, self.sin)
        width = self.cos.shape[-1]
        swapped = torch.cat((x[..., width // 2 : width], x[..., : width // 2]), dim=-1)
        turned = (x[..., :width] * self.cos + swapped * self.sin).to(x.dtype)
        return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), dim=-1)


class Rope(nn.Module):
    frequencies: Tensor  # (tables, rotary_dim); the first half is negated, which gives `Rotation.sin` its signs

    def __init__(self, config: RopeConfig) -> None:
        super().__init__()
        kind = config.rope_parameters["rope_type"]
        self._exact_frequencies, self.magnitude = frequencies_of(config)
        # LongRoPE changes table when a row grows past this length.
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
        """positions and long_table: (batch, tokens)."""
        frequencies = self.frequencies if long_table is None else self.frequencies[long_table.long()][:, :, None]
        angles = positions[:, :, None, None].float() * frequencies
        if self.magnitude == 1:
            return Rotation(angles.cos(), angles.sin())
        return Rotation(angles.cos() * self.magnitude, angles.sin() * self.magnitude)
