"""The cache inside an exported program, and attention over it.

It holds one unpadded row, so a token's position is its slot. Nothing is read before this sequence has written it:
ExecuTorch leaves a mutable buffer uninitialised.
"""

import torch
from torch import Tensor, nn

from ..backends import eager
from ..backends.interface import AttentionSpec, Span
from ..config import ModelConfig
from ..layers import soft_cap
from ..support.value_checks import Checks


class ExportedCache(nn.Module):
    length: Tensor  # (1,): filled slots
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
        tokens, first = cache_position.shape[0], cache_position[:1]
        offsets = torch.arange(tokens, device=first.device)
        self.start = torch.minimum(first, cache.length).clamp(min=0)  # a later position appends, as in StaticCache
        self.end = self.start + tokens
        self.long_rope: Tensor | None = None
        self.positions = self.start + offsets
        checks.require(lambda: (first >= 0) & (cache_position == first + offsets) & (self.end <= cache.capacity), str)
        self.slots = torch.where(self.end <= cache.capacity, self.positions, offsets)

    def choose_rope_table(self, threshold: int) -> None:
        """The model takes the long table once a row is past `threshold`, and the cached keys must have had it too."""
        self.long_rope = (self.end > threshold).long()
        self.checks.require(lambda: (self.start == 0) | (self.long_rope == self.cache.long_rope), str)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, span: Span, spec: AttentionSpec) -> Tensor:
        """A backend that is given only the new keys and values, as (1, kv_heads, tokens, head_dim)."""
        # The model's own checks, of the token ids for one, empty the span when they fail.
        span.once("checked", lambda: self.checks.require(lambda: span.ends > 0, str))
        layer, kv_heads, (_, tokens, heads, head_dim) = self.cache.layers[spec.layer], key.shape[1], query.shape
        first, count, bias = span.once(spec.window, lambda: self._visible(spec.window, heads // kv_heads))
        keys = self._store(layer.get_buffer("keys"), 2, key[0].transpose(1, 2)).narrow(2, first, count)
        values = self._store(layer.get_buffer("values"), 1, value[0]).narrow(1, first, count)

        # A group's queries share their keys. Tokens go before the group, or the tracer can't prove the strides.
        queries = _swap_leading((query * spec.scale).view(tokens, kv_heads, -1)).view(kv_heads, -1, head_dim)
        scores = soft_cap(torch.bmm(queries, keys).float(), spec.softcap) + bias
        out = torch.bmm(scores.softmax(-1).to(values.dtype), values)  # (kv_heads, tokens * group, head_dim)
        return _swap_leading(out.view(kv_heads, tokens, -1)).view(query.shape)

    def commit(self) -> None:
        self.cache.length.copy_(self.checks.choose(self.end, self.cache.length))
        if self.long_rope is not None:
            self.cache.long_rope.copy_(self.checks.choose(self.long_rope, self.cache.long_rope))

    def _store(self, buffer: Tensor, dim: int, new: Tensor) -> Tensor:
        buffer[(slice(None),) * dim + (self.slots,)] = self.checks.choose(new, buffer.index_select(dim, self.slots))
        return buffer

    def _visible(self, window: int | None, group: int) -> tuple[int, int, Tensor]:
        """The first slot that any query sees, how many they see, and the (tokens * group, count) additive mask."""
        begin = (self.slots[:1] + 1 - (window or self.cache.capacity)).clamp(min=0)
        first, count = torch.sym_int(begin.item()), torch.sym_int((self.slots[-1:] + 1 - begin).item())
        for bound in (first >= 0, count >= 1, count <= self.cache.capacity, first + count <= self.cache.capacity):
            torch._check(bound)  # tells the tracer, which can't see the values
        mask = eager.visible((self.slots - begin)[:, None].repeat(1, group).view(1, -1), 0, count, window)[0, 0]
        return first, count, torch.where(mask, 0.0, -torch.inf)


def _swap_leading(x: Tensor) -> Tensor:
    return x.transpose(0, 1).clone(memory_format=torch.contiguous_format)
