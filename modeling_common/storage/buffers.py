"""What a KV cache stores. Each row's real tokens lie from slot 0; padding is only noted, column by column."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from ..support import validation
from ..support.value_checks import Checks

# In `CacheBuffers.tokens`, beside token ids:
PADDING = -1
OPAQUE = -2  # a real token that its id doesn't describe: it came as an embedding, or at a custom position


class LayerCache(nn.Module):
    keys: Tensor  # (batch, kv_heads, slots, head_dim). Unfilled slots are finite, so a weight of 0 hides them
    values: Tensor


class CacheBuffers(nn.Module):
    """The tensors and the writes to them. `StaticCache` adds the checks, and what callers use."""

    columns: Tensor  # ()
    lengths: Tensor  # (batch,) int32: real tokens
    tokens: Tensor  # (batch, max_cache_len): each column's token id, PADDING or OPAQUE
    long_rope: Tensor  # (batch,): whether the row's keys were turned by LongRoPE's long table
    last_hidden: Tensor  # (batch, hidden): of each row's last real token, for padding that follows in a later call

    def __init__(self, max_batch_size: int | None, max_cache_len: int) -> None:
        super().__init__()
        self.max_batch_size, self.max_cache_len = max_batch_size, max_cache_len
        self.layers = nn.ModuleList()
        self._is_torn = False

    @property
    def is_allocated(self) -> bool:
        return len(self.layers) > 0

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        buffers: Any = self.layers[layer]
        return buffers.keys, buffers.values

    def rewind(self, columns: Tensor) -> None:
        """Forgets everything from column `columns` on."""
        lengths = self._count_real(columns)
        self.last_hidden.masked_fill_((lengths < self.lengths)[:, None], 0)
        self.tokens.masked_fill_(torch.arange(self.max_cache_len, device=columns.device) >= columns, PADDING)
        self.lengths.copy_(lengths)
        self.columns.copy_(columns)

    def commit(self, tokens: Tensor, ends: Tensor, long_rope: Tensor | None, hidden: Tensor, checks: Checks) -> None:
        """Makes a forward's keys count. Until now they lay past each row's length, where nothing reads."""
        batch, width = tokens.shape
        columns = self.columns + torch.arange(width, device=tokens.device)
        if checks.passed is not None:  # a failed check writes back what is there
            columns = columns % self.max_cache_len
            tokens = checks.choose(tokens, self.tokens[:batch, columns])
        self.tokens[:batch].index_copy_(1, columns, tokens)
        self.lengths[:batch].copy_(ends)
        self.last_hidden[:batch].copy_(checks.choose(hidden.to(self.last_hidden.dtype), self.last_hidden[:batch]))
        if long_rope is not None:
            self.long_rope[:batch].copy_(checks.choose(long_rope, self.long_rope[:batch]))
        self.columns.add_(width if checks.passed is None else checks.passed * width)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Marks the cache for the length of an update of several buffers, so that an interrupted one is noticed."""
        self._is_torn = True
        yield
        self._is_torn = False

    def _count_real(self, columns: Tensor) -> Tensor:
        before = torch.arange(self.max_cache_len, device=columns.device) < columns
        return ((self.tokens != PADDING) & before).sum(1, dtype=torch.int32)

    # ---- Allocation. No buffer may be an inference tensor, which could not be updated outside that mode ----

    def _allocate(self, config: ModelConfig, batch: int, slots: int, device: torch.device, dtype: torch.dtype) -> None:
        """Makes the buffers, or larger ones with the same contents."""
        check_size(config, batch, slots, dtype)
        is_growing = self.is_allocated

        def make(owner: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, fill: int = 0) -> None:
            with torch.inference_mode(False):
                buffer = torch.full(shape, fill, dtype=dtype, device=device)
            if is_growing:
                old = owner.get_buffer(name)
                buffer[tuple(slice(size) for size in old.shape)] = old
            owner.register_buffer(name, buffer, persistent=False)

        with self.changing():
            layers = self.layers or nn.ModuleList(LayerCache() for _ in range(config.num_hidden_layers))
            self.layers = nn.ModuleList()  # if memory runs out, no buffers of mixed sizes outlive the reset
            for layer in layers:
                for name in ("keys", "values"):
                    make(layer, name, (batch, config.local_kv_heads, slots, config.head_dim), dtype)
            make(self, "columns", (), torch.int64)
            make(self, "lengths", (batch,), torch.int32)
            make(self, "tokens", (batch, slots), torch.int64, PADDING)
            make(self, "long_rope", (batch,), torch.bool)
            make(self, "last_hidden", (batch, config.hidden_size), dtype)
            self.max_batch_size, self.max_cache_len, self.layers = batch, slots, layers

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CacheBuffers":
        with torch.inference_mode(False):
            return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Finishes a deep copy or an unpickling."""
        super().__setstate__(state)
        self._apply(lambda buffer: buffer.clone() if buffer.is_inference() else buffer)


def check_size(config: ModelConfig, batch: int, slots: int, dtype: torch.dtype) -> None:
    size = 2 * config.num_hidden_layers * batch * config.local_kv_heads * slots * config.head_dim * dtype.itemsize
    if slots > validation.MAX_CACHE_LEN or size > validation.MAX_CACHE_BYTES:
        raise ValueError(
            f"A cache with max_batch_size {batch:,} and max_cache_len {slots:,} would need "
            f"{validation.describe_bytes(size)}. The limits are {validation.MAX_CACHE_LEN:,} columns and "
            f"{validation.describe_bytes(validation.MAX_CACHE_BYTES)}."
        )
