"""The keys and values of a cache. Each sequence has a slot, in which its tokens lie from position 0 with no gaps."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..kernels import dispatch
from ..support import validation
from ..support.transfer import to_device
from .layout import Group
from .pages import Pages


class Sizes(Protocol):
    """The part of a model's config that shapes its cache."""

    num_hidden_layers: int
    hidden_size: int
    head_dim: int

    @property
    def local_kv_heads(self) -> int: ...


class LayerBuffers(nn.Module):
    keys: Tensor  # (slots, kv_heads, capacity, head_dim). Unfilled positions are finite, so a weight of 0 hides them
    values: Tensor


class CacheStorage(nn.Module):
    """It doesn't know how full a slot is: whoever fills it does. No buffer is an inference tensor or is saved."""

    last_hidden: Tensor  # (slots, hidden): the model's final state after each slot's last token

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self._pages = Pages()

    @property
    def is_allocated(self) -> bool:
        return len(self.layers) > 0

    @property
    def capacity(self) -> int:
        return self.keys_and_values(0)[0].shape[2]

    def suits(self, device: torch.device, dtype: torch.dtype) -> bool:
        return (self.last_hidden.device, self.last_hidden.dtype) == (device, dtype)

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        buffers: Any = self.layers[layer]
        return buffers.keys, buffers.values

    def store(self, layer: int, key: Tensor, value: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        """Writes a group's (rows, width, kv_heads, head_dim) keys and values, and returns what its span refers to."""
        span, buffers = group.span, self.keys_and_values(layer)
        keys, values = buffers
        if span.slots is None and len(keys) != len(key):
            keys, values = (buffer[group.first_slot : group.first_slot + len(key)] for buffer in buffers)
        if (kernels := dispatch.kernels_for(key, value, keys)) is not None and not dispatch.is_traced():
            kernels.store(key, value, keys, values, span.ends, span.slots, group.counts)
            return keys, values

        slots, positions, is_real = span.once("destinations", lambda: _destinations(group, keys.shape[2]))
        for buffer, new in zip(buffers, (key, value), strict=True):
            new = new.to(buffer.dtype)  # they differ under autocast
            if is_real is not None:
                new = torch.where(is_real, new, buffer[slots, :, positions])
            buffer[slots, :, positions] = new
        return keys, values

    def clear(self) -> None:
        for buffer in self.buffers():
            self._pages.clear(buffer)

    def erase(self, slot: int, first: int, end: int) -> None:
        """For keys that are given up and may not be finite."""
        if first < end:
            for buffer in self.layers.buffers():
                buffer[slot, :, first:end] = 0

    def copy_slots(self, sources: list[int], length: int) -> None:
        """Slot i becomes what slot `sources[i]` was, as far as position `length`."""
        if moves := [(target, source) for target, source in enumerate(sources) if target != source]:
            targets, origins = to_device(moves, self.last_hidden.device).unbind(1)
            for buffer in (*(buffer[:, :, :length] for buffer in self.layers.buffers()), *self._slot_records()):
                buffer[targets] = buffer[origins]

    def _slot_records(self) -> list[Tensor]:
        """What else there is for each slot."""
        return [self.last_hidden]

    def allocate(self, sizes: Sizes, slots: int, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        """Makes the buffers, or larger ones with the same contents."""
        check_size(sizes, slots, capacity, dtype)
        is_growing = self.is_allocated
        layers = self.layers or nn.ModuleList(LayerBuffers() for _ in range(sizes.num_hidden_layers))
        self.layers = nn.ModuleList()  # if memory runs out, no buffers of mixed sizes are left in use
        self._pages = Pages()

        def replace(owner: nn.Module, name: str, buffer: Tensor) -> None:
            if is_growing:
                old = owner.get_buffer(name)
                buffer[tuple(slice(size) for size in old.shape)] = old
            owner.register_buffer(name, buffer, persistent=False)

        shape = slots, sizes.local_kv_heads, capacity, sizes.head_dim
        with torch.inference_mode(False):
            for layer in layers:
                for name in ("keys", "values"):
                    replace(layer, name, self._pages.zeros(shape, dtype, device))
            replace(self, "last_hidden", torch.zeros(slots, sizes.hidden_size, dtype=dtype, device=device))
            for name, buffer in self._new_records(slots, capacity, device).items():
                replace(self, name, buffer)
        self.layers = layers

    def _new_records(self, slots: int, capacity: int, device: torch.device) -> dict[str, Tensor]:
        """A subclass's further buffers, by name."""
        return {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CacheStorage":
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._pages.keep_only(list(self.buffers()))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Finishes a deep copy or an unpickling."""
        super().__setstate__(state)
        self._apply(lambda buffer: buffer.clone() if buffer.is_inference() else buffer)


def _destinations(group: Group, capacity: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Shapes stay fixed: a token that must not be stored gets a position too, and writes back what is there."""
    ends, slots = group.span.ends, group.span.slots
    if slots is None:
        slots = torch.arange(len(ends), device=ends.device) + group.first_slot
    from_end = torch.arange(group.width, device=ends.device) - group.width
    is_real = None if group.counts is None else (from_end >= -group.counts[:, None])[:, :, None, None]
    return slots.long()[:, None], (ends[:, None] + from_end) % capacity, is_real


def check_size(sizes: Sizes, slots: int, capacity: int, dtype: torch.dtype) -> None:
    size = 2 * sizes.num_hidden_layers * slots * sizes.local_kv_heads * capacity * sizes.head_dim * dtype.itemsize
    if capacity > validation.MAX_CACHE_LEN or size > validation.MAX_CACHE_BYTES:
        raise ValueError(
            f"A cache for {slots:,} sequences with max_cache_len {capacity:,} would need "
            f"{validation.describe_bytes(size)}. The limits are {validation.MAX_CACHE_LEN:,} columns and "
            f"{validation.describe_bytes(validation.MAX_CACHE_BYTES)}."
        )
