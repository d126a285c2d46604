"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, a sliding window, and rope on part of each head."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from .modeling_common.attention import AttentionSpec, Chunk, attend
from .modeling_common.causal_lm import CausalLM, replayable
from .modeling_common.config import ModelConfig
from .modeling_common.layers import Embedding, Gate, Linear, RMSNorm


@dataclass(init=False)
class Phi3Config(ModelConfig):
    model_type = "phi3"

    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    max_position_embeddings: int = 4096
    original_max_position_embeddings: int = 4096  # LongRoPE's threshold
    partial_rotary_factor: float = 1.0
    rms_norm_eps: float = 1e-5
    hidden_act: str = "silu"
    resid_pdrop: float = 0.0
    sliding_window: int | None = None
    layer_types: list[str] | None = None  # None: every layer slides
    eos_token_id: int | list[int] | None = 32000
    pad_token_id: int | None = 32000

    def __post_init__(self) -> None:
        if self.rope_scaling and self.rope_scaling["rope_type"] in ("su", "yarn"):  # LongRoPE's early names
            self.rope_scaling["rope_type"] = "longrope"

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def layer_windows(self) -> list[int | None]:
        return self.windows_of(self.sliding_window, self.layer_types)


class Phi3ForCausalLM(CausalLM):
    config_class = Phi3Config
    tp_plan: ClassVar = {"qkv_proj": "columns", "o_proj": "rows", "gate_up_proj": "columns", "down_proj": "rows"}
    tp_fused: ClassVar = {  # split part by part
        "qkv_proj": ("num_attention_heads", "num_key_value_heads", "num_key_value_heads"),
        "gate_up_proj": ("intermediate_size", "intermediate_size"),
    }

    def __init__(self, config: Phi3Config) -> None:
        super().__init__(config, Phi3Model)


class Phi3Model(nn.Module):
    def __init__(self, config: Phi3Config) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Phi3DecoderLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        """From embeddings to final states, both (batch, tokens, hidden_size)."""
        for layer in self.layers:
            hidden = layer(chunk.observe(hidden), chunk)
        return self.norm(hidden)


class Phi3DecoderLayer(nn.Module):
    def __init__(self, config: Phi3Config, layer: int) -> None:
        super().__init__()
        self.self_attn = Phi3Attention(config, layer)
        self.mlp = Phi3MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        hidden = hidden + self.dropout(self.self_attn(self.input_layernorm(hidden), chunk))
        return hidden + self.dropout(self.mlp(self.post_attention_layernorm(hidden)))


class Phi3Attention(nn.Module):
    def __init__(self, config: Phi3Config, layer: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.spec = AttentionSpec(layer, scale=config.head_dim**-0.5, window=config.layer_windows[layer])
        self.group = config.num_attention_heads // config.num_key_value_heads
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.qkv_proj = Linear(config.hidden_size, query_size + 2 * key_size)  # all queries, all keys, all values
        self.o_proj = Linear(query_size, config.hidden_size)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        heads = self.qkv_proj(hidden).view(*hidden.shape[:2], -1, self.head_dim)  # (batch, tokens, heads, head_dim)
        kv_heads = heads.shape[2] // (self.group + 2)
        query, key, value = heads.split([self.group * kv_heads, kv_heads, kv_heads], dim=2)
        attended = attend(chunk.rotate(query), chunk.rotate(key), value, chunk, self.spec)
        return self.o_proj(attended.flatten(2))


class Phi3MLP(nn.Module):
    def __init__(self, config: Phi3Config) -> None:
        super().__init__()
        self.gate_up_proj = Linear(config.hidden_size, 2 * config.intermediate_size)  # the gates come first
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)
        self.gate = Gate(config.hidden_act)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.gate(*self.gate_up_proj(hidden).chunk(2, dim=-1)))


# These keep no Python state from one call to the next, so a decode step may be recorded and replayed.
replayable(Phi3ForCausalLM, Phi3Model, Phi3DecoderLayer, Phi3Attention, Phi3MLP)
