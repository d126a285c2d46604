"""The cache inside an exported program, and attention over it.

It holds one unpadded row, so a token's column is its position. Nothing is read before this sequence has written it:
ExecuTorch leaves a mutable buffer uninitialised.
"""

import torch
from torch import Tensor, nn

from ..backends import eager
from ..backends.interface import AttentionSpec, Span
from ..config import ModelConfig
from ..layers import soft_cap
from ..padded.columns import first_column
from ..rope.rotation import Rope
from ..support.torch_internals import assume
from ..support.value_checks import Checks


class ExportedCache(nn.Module):
    length: Tensor  # (1,): tokens so far
    long_rope: Tensor  # (1,): 1 if their keys were turned by LongRoPE's long table

    def __init__(self, config: ModelConfig, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.capacity = capacity
        self.layers = nn.ModuleList(nn.Module() for _ in range(config.num_hidden_layers))
        heads, head_dim = config.num_key_value_heads, config.head_dim
        # Each lies as its matrix product reads it, because ExecuTorch transposes by copying.
        shapes = {"keys": (heads, head_dim, capacity), "values": (heads, capacity, head_dim)}
        for layer in self.layers:
            for name, shape in shapes.items():
                layer.register_buffer(name, torch.zeros(shape, device=device, dtype=dtype), persistent=False)
        for name in ("length", "long_rope"):
            self.register_buffer(name, torch.zeros(1, device=device, dtype=torch.long), persistent=False)


class Step:
    """One call's place in the cache. A call that fails a check writes back what is there."""

    def __init__(self, cache: ExportedCache, cache_position: Tensor, checks: Checks) -> None:
        self.cache, self.checks = cache, checks
        offsets = torch.arange(cache_position.shape[0], device=cache_position.device)
        self.start = first_column(cache.length, cache_position, checks)
        self.positions, self.end = self.start + offsets, self.start + cache_position.shape[0]
        self.long_table: Tensor | None = None
        checks.require(lambda: self.end <= cache.capacity)
        self.places = torch.where(self.end <= cache.capacity, self.positions, offsets)  # always inside the cache

    def keep_rope_table(self, rope: Rope) -> None:
        self.long_table = rope.takes_long_table(self.end, None).long()
        rope.require_same_table(self.cache.long_rope, self.long_table, self.start == 0, self.checks)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, span: Span, spec: AttentionSpec) -> Tensor:
        """A backend that is given only the new keys and values, as (1, kv_heads, tokens, head_dim)."""
        # The model's own checks, of the token ids for one, empty the span when they fail.
        span.once("checked", lambda: self.checks.require(lambda: span.ends > 0))
        layer, kv_heads, (_, tokens, heads, head_dim) = self.cache.layers[spec.layer], key.shape[1], query.shape
        first, count, bias = span.once(spec.window, lambda: self._visible(spec.window, heads // kv_heads))
        keys = self._store(layer.get_buffer("keys"), 2, key[0].transpose(1, 2)).narrow(2, first, count)
        values = self._store(layer.get_buffer("values"), 1, value[0]).narrow(1, first, count)
        if spec.formula is not None:
            visible = (bias == 0)[None, None, :: heads // kv_heads]
            return spec.formula(query, keys.transpose(1, 2)[None], values[None], visible, spec)

        # A group's queries share their keys. Tokens go before the group, or the tracer can't prove the strides.
        queries = _swap_leading((query * spec.scale).view(tokens, kv_heads, -1)).view(kv_heads, -1, head_dim)
        scores = soft_cap(torch.bmm(queries, keys).float(), spec.softcap) + bias
        out = torch.bmm(scores.softmax(-1).to(values.dtype), values)  # (kv_heads, tokens * group, head_dim)
        return _swap_leading(out.view(kv_heads, tokens, -1)).view(query.shape)

    def commit(self) -> None:
        self.checks.update(self.cache.length, self.end)
        if self.long_table is not None:
            self.checks.update(self.cache.long_rope, self.long_table)

    def _store(self, buffer: Tensor, dim: int, new: Tensor) -> Tensor:
        buffer[(slice(None),) * dim + (self.places,)] = self.checks.choose(new, buffer.index_select(dim, self.places))
        return buffer

    def _visible(self, window: int | None, group: int) -> tuple[int, int, Tensor]:
        """The first key that any query sees, how many they see, and the (tokens * group, count) additive mask."""
        begin = (self.places[:1] + 1 - (window or self.cache.capacity)).clamp(min=0)
        first, count = torch.sym_int(begin.item()), torch.sym_int((self.places[-1:] + 1 - begin).item())
        for bound in (first >= 0, count >= 1, count <= self.cache.capacity, first + count <= self.cache.capacity):
            assume(bound)
        mask = eager.visible((self.places - begin)[:, None].repeat(1, group).view(1, -1), 0, count, window)[0, 0]
        return first, count, torch.where(mask, 0.0, -torch.inf)


def _swap_leading(x: Tensor) -> Tensor:
    return x.transpose(0, 1).clone(memory_format=torch.contiguous_format)
