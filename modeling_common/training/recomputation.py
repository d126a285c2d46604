"""Gradient checkpointing: a layer keeps only its input, and the backward pass computes the rest again."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from ..support import validation


@dataclass(frozen=True)
class Recomputation:
    options: dict[str, Any]  # for torch's `checkpoint`
    every_n_layers: int
    offload: bool  # the layers' inputs wait in the host's memory

    def __post_init__(self) -> None:
        validation.require_int("every_n_layers", self.every_n_layers)

    def applied_to(self, decoder: Any) -> nn.Module:
        """A stand-in for one call. The decoder itself stays as it is, so that `generate` can still replay it."""
        stand_in = copy.copy(decoder)
        vars(stand_in)["layers"] = [
            layer if index % self.every_n_layers else _Recomputed(layer, self)
            for index, layer in enumerate(decoder.layers)
        ]
        return stand_in


class _Recomputed:
    def __init__(self, layer: nn.Module, how: Recomputation) -> None:
        self._layer, self._how = layer, how

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        options = {"use_reentrant": False, **self._how.options}
        if options["use_reentrant"] and not hidden.requires_grad:  # or the layer's weights would get no gradient
            hidden = hidden.detach().requires_grad_()
        with save_on_cpu(pin_memory=hidden.is_cuda) if self._how.offload else nullcontext():
            return checkpoint(partial(self._layer, **kwargs), hidden, *args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
