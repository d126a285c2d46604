"""The KV cache. Each row's real tokens lie from slot 0; padding is only noted, column by column."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import limits, spellings
from .config import ModelConfig
from .graphs import Checks

# In `StaticCache.tokens`, beside token ids:
PADDING = -1
OPAQUE = -2  # a real token that its id doesn't describe: it came as an embedding, or at a custom position

_generating: dict[int, int] = {}  # id(cache): thread. Not on the cache, where it would be traced and copied


@dataclass
class Past:
    """What a forward finds in the cache, for the rows of its batch."""

    columns: Tensor  # ()
    lengths: Tensor  # (batch,) int32
    tokens: Tensor  # (batch, capacity)
    is_rewound: bool  # cache_position may have put `columns` before the cache's own end

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    def was_real(self, columns: Tensor) -> Tensor:
        return self.tokens[:, columns.clamp(max=self.capacity - 1)] != PADDING


class LayerCache(nn.Module):
    keys: Tensor  # (batch, kv_heads, slots, head_dim). Unfilled slots are finite, so a weight of 0 hides them
    values: Tensor


class StaticCache(nn.Module):
    """Room for `max_cache_len` columns, padding included, in buffers that never move.

    It is allocated at once if `max_batch_size`, `device` and `dtype` are given, and otherwise at the first write.
    """

    columns: Tensor  # ()
    lengths: Tensor  # (batch,) int32: real tokens
    tokens: Tensor  # (batch, max_cache_len): each column's token id, PADDING or OPAQUE
    long_rope: Tensor  # (batch,): whether the row's keys were turned by LongRoPE's long table
    last_hidden: Tensor  # (batch, hidden): of each row's last real token, for padding that follows in a later call

    def __init__(
        self,
        config: ModelConfig,
        *,
        max_cache_len: int | None = None,
        max_batch_size: int | None = None,
        batch_size: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | str | None = None,
        offloading: bool = False,
    ) -> None:
        if offloading:
            spellings.refuse("An offloaded cache", spellings.SPLIT)
        self._start(
            config,
            config.max_position_embeddings if max_cache_len is None else max_cache_len,
            spellings.either(max_batch_size=max_batch_size, batch_size=batch_size),
            None if device is None else spellings.parse_device(device),
            spellings.parse_dtype(dtype),
        )
        self._check_size(config, self.max_batch_size or 1, self.max_cache_len, self._dtype or torch.float16)
        if self.max_batch_size is not None and self._device is not None and self._dtype is not None:
            self._allocate(config, self.max_batch_size, self.max_cache_len, self._device, self._dtype)

    def _start(
        self,
        config: ModelConfig | None,
        max_cache_len: int,
        max_batch_size: int | None,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        limits.require_int("max_cache_len", max_cache_len)
        if max_batch_size is not None:
            limits.require_int("max_batch_size", max_batch_size)
        self.max_cache_len, self.max_batch_size, self._device, self._dtype = (
            max_cache_len,
            max_batch_size,
            device,
            dtype,
        )
        self.layers = nn.ModuleList()
        self.filled_by: int | None = None  # the identity of the model whose keys these are, when that is known
        self._made_for = None if config is None else _describe(config)
        self._ignores_positions = False
        self._is_torn = False

    # ---- For callers ----

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Columns so far, padding included."""
        return int(self.columns) if self.is_allocated else 0

    def get_max_cache_shape(self, layer_idx: int = 0) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        self._check_thread()
        self._is_torn = True
        for buffer in self.buffers():
            buffer.zero_()
        if self.is_allocated:
            self.tokens.fill_(PADDING)
        self.filled_by, self._ignores_positions, self._is_torn = None, False, False

    def crop(self, max_length: int) -> None:
        """Keeps the first `max_length` columns. A negative number drops that many from the end."""
        self.check_usable()
        if self.is_allocated:
            kept = self.columns + max_length if max_length < 0 else self.columns.clamp(max=max_length)
            with self.changing():
                self.rewind(kept.clamp(min=0))

    def reorder_cache(self, rows: Tensor | Sequence[int]) -> None:
        """Row i becomes what row `rows[i]` was."""
        self.check_usable()
        if not self.is_allocated:
            return
        rows, size = torch.as_tensor(rows, device=self.lengths.device), len(self.lengths)
        is_index = rows.dim() == 1 and rows.dtype in (torch.int32, torch.int64) and 0 < len(rows) <= size
        if not is_index or rows.min() < 0 or rows.max() >= size:
            raise ValueError(f"rows must list up to {size} of the cache's {size} row numbers, not {rows.tolist()}.")
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        filled = [buffer[:, :, : int(self.lengths.max())] for buffer in self.layers.buffers()]
        with self.changing():
            for buffer in (*filled, self.lengths, self.tokens, self.long_rope, self.last_hidden):
                buffer[moved] = buffer[rows[moved]]

    # ---- For the model and `generate` ----

    @property
    def is_allocated(self) -> bool:
        return len(self.layers) > 0

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        buffers: Any = self.layers[layer]
        return buffers.keys, buffers.values

    def admit(self, config: ModelConfig, batch: int, device: torch.device, dtype: torch.dtype, in_graph: bool) -> None:
        """Checks that the cache suits this model and batch, and allocates it if need be."""
        if self._made_for not in (None, _describe(config)):
            raise ValueError(f"The cache was built for another model: {self._made_for}, not {_describe(config)}.")
        if self.is_allocated:
            own_device, own_dtype = self.last_hidden.device, self.last_hidden.dtype
        else:
            own_device, own_dtype = self._device or device, self._dtype or dtype
        if (own_device, own_dtype) != (device, dtype):
            raise ValueError(
                f"The cache has dtype {own_dtype} on device {own_device}, but the model has {dtype} on {device}."
            )
        if not in_graph:
            self._make_room(config, batch, device, dtype)
        elif not self.is_allocated:
            raise ValueError("A graph can't allocate a cache: give StaticCache max_batch_size, device and dtype.")
        if batch > len(self.lengths):
            raise ValueError(
                f"A batch of {batch} rows is larger than the cache's max_batch_size of {len(self.lengths)}."
            )

    def reserve(self, columns: int) -> None:
        if columns > self.max_cache_len:
            raise ValueError(self.explain_overflow(columns))

    def explain_overflow(self, columns: int) -> str:
        return f"The cache is too short: {columns} columns are needed, and max_cache_len is {self.max_cache_len}."

    def find_past(self, batch: int, tokens: int, cache_position: Tensor | None, checks: Checks) -> Past:
        """Where `tokens` new columns go. It writes nothing."""
        if cache_position is not None and not self._ignores_positions and cache_position.shape != (tokens,):
            self._ignores_positions = True
            if not torch.compiler.is_compiling():
                warnings.warn(
                    f"cache_position has shape {tuple(cache_position.shape)}, not one entry for each of the {tokens} "
                    "new tokens. This cache will ignore cache_position, and append, until it is reset.",
                    stacklevel=5,
                )
        position = None if self._ignores_positions else cache_position
        columns, lengths = self.columns, self.lengths[:batch]
        if position is not None:
            given = position.to(columns.device)
            checks.require(
                lambda: (given >= 0) & (given == given[0] + torch.arange(tokens, device=given.device)),
                lambda: f"cache_position must count up one by one from 0 or later, not {given.tolist()}.",
            )
            columns = torch.minimum(columns, given[0].clamp(min=0))
            lengths = self._count_real(columns)[:batch]
        if checks.in_graph:
            if tokens > self.max_cache_len:
                raise ValueError(self.explain_overflow(tokens))
            checks.require(lambda: columns + tokens <= self.max_cache_len, str)
        else:
            self.reserve(int(columns) + tokens)
        return Past(columns, lengths, self.tokens[:batch], is_rewound=position is not None)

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

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other threads out for one `generate`, which can recompute whatever an interruption spoiled."""
        _generating.setdefault(id(self), threading.get_ident())
        self._check_thread()
        try:
            if self._is_torn:
                self.reset()
            yield
        finally:
            _generating.pop(id(self), None)

    def check_usable(self) -> None:
        self._check_thread()
        if self._is_torn:
            raise RuntimeError("The cache was interrupted in the middle of an update. It needs a reset().")

    def _check_thread(self) -> None:
        if _generating.get(id(self), threading.get_ident()) != threading.get_ident():
            raise RuntimeError("Another thread's generate is using this cache. Give each thread its own.")

    def _count_real(self, columns: Tensor) -> Tensor:
        before = torch.arange(self.max_cache_len, device=columns.device) < columns
        return ((self.tokens != PADDING) & before).sum(1, dtype=torch.int32)

    # ---- Allocation ----

    def _make_room(self, config: ModelConfig, batch: int, device: torch.device, dtype: torch.dtype) -> None:
        if not self.is_allocated:
            self._allocate(config, self.max_batch_size or batch, self.max_cache_len, device, dtype)

    @staticmethod
    def _check_size(config: ModelConfig, batch: int, slots: int, dtype: torch.dtype) -> None:
        size = 2 * config.num_hidden_layers * batch * config.local_kv_heads * slots * config.head_dim
        size *= dtype.itemsize
        if slots > limits.MAX_CACHE_LEN or size > limits.MAX_CACHE_BYTES:
            raise ValueError(
                f"A cache with max_batch_size {batch:,} and max_cache_len {slots:,} would need "
                f"{limits.describe_bytes(size)}. The limits are {limits.MAX_CACHE_LEN:,} columns and "
                f"{limits.describe_bytes(limits.MAX_CACHE_BYTES)}."
            )

    def _allocate(self, config: ModelConfig, batch: int, slots: int, device: torch.device, dtype: torch.dtype) -> None:
        """Makes the buffers, or larger ones with the same contents."""
        self._check_size(config, batch, slots, dtype)

        def make(owner: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, fill: int = 0) -> None:
            with torch.inference_mode(False):  # an inference tensor could not be updated outside that mode
                buffer = torch.full(shape, fill, dtype=dtype, device=device)
            if (old := getattr(owner, name, None)) is not None:
                buffer[tuple(slice(size) for size in old.shape)] = old
            owner.register_buffer(name, buffer, persistent=False)

        with self.changing():
            layers = self.layers or nn.ModuleList(LayerCache() for _ in range(config.num_hidden_layers))
            for layer in layers:
                for name in ("keys", "values"):
                    make(layer, name, (batch, config.local_kv_heads, slots, config.head_dim), dtype)
            make(self, "columns", (), torch.int64)
            make(self, "lengths", (batch,), torch.int32)
            make(self, "tokens", (batch, slots), torch.int64, PADDING)
            make(self, "long_rope", (batch,), torch.bool)
            make(self, "last_hidden", (batch, config.hidden_size), dtype)
            self.layers, self.max_batch_size, self.max_cache_len = layers, batch, slots
            self._made_for = _describe(config)


class DynamicCache(StaticCache):
    """The same cache, doubling when it is full. Inside a graph it can't grow."""

    FIRST_SIZE = 256

    def __init__(self, config: ModelConfig | None = None, *, offloading: bool = False) -> None:
        if offloading:
            spellings.refuse("An offloaded cache", spellings.SPLIT)
        self._start(config, self.FIRST_SIZE, None, None, None)

    def reserve(self, columns: int) -> None:
        if columns > self.max_cache_len:
            slots = max(columns, 2 * self.max_cache_len)
            self._allocate(self._config, len(self.lengths), slots, self.last_hidden.device, self.last_hidden.dtype)

    def _make_room(self, config: ModelConfig, batch: int, device: torch.device, dtype: torch.dtype) -> None:
        self._config = config
        if batch > (self.max_batch_size or 0):
            self._allocate(config, batch, self.max_cache_len, device, dtype)


def require_cache(cache: Any) -> StaticCache:
    if not isinstance(cache, StaticCache):
        kind = f"{type(cache).__module__}.{type(cache).__name__}".removeprefix("builtins.")
        raise TypeError(f"past_key_values must be a StaticCache or DynamicCache from fa_models, not a {kind}.")
    return cache


def _describe(config: ModelConfig) -> tuple[str, int, int, int, int]:
    """Family, layers, hidden size, KV heads and head size."""
    return config.model_type, config.num_hidden_layers, config.hidden_size, config.local_kv_heads, config.head_dim
