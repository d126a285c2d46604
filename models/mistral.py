"""Mistral and Ministral: Llama with a sliding window, and never a bias."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from .modeling_common.attention import AttentionSpec, Chunk, attend
from .modeling_common.causal_lm import CausalLM, replayable
from .modeling_common.config import ModelConfig
from .modeling_common.layers import Embedding, Gate, Linear, RMSNorm


@dataclass(init=False)
class MistralConfig(ModelConfig):
    model_type = "mistral"
    other_model_types = ("ministral",)

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    hidden_act: str = "silu"
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None  # None: every layer slides

    @property
    def layer_windows(self) -> list[int | None]:
        return self.windows_of(self.sliding_window, self.layer_types)


class MistralForCausalLM(CausalLM):
    config_class = MistralConfig
    tp_plan: ClassVar = {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "columns"),
        **dict.fromkeys(("o_proj", "down_proj"), "rows"),
    }

    def __init__(self, config: MistralConfig) -> None:
        super().__init__(config, MistralModel)


class MistralModel(nn.Module):
    def __init__(self, config: MistralConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(MistralDecoderLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        """From embeddings to final states, both (batch, tokens, hidden_size)."""
        for layer in self.layers:
            hidden = layer(chunk.observe(hidden), chunk)
        return self.norm(hidden)


class MistralDecoderLayer(nn.Module):
    def __init__(self, config: MistralConfig, layer: int) -> None:
        super().__init__()
        self.self_attn = MistralAttention(config, layer)
        self.mlp = MistralMLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), chunk)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class MistralAttention(nn.Module):
    def __init__(self, config: MistralConfig, layer: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.spec = AttentionSpec(layer, scale=config.head_dim**-0.5, window=config.layer_windows[layer])
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_size)
        self.k_proj = Linear(config.hidden_size, key_size)
        self.v_proj = Linear(config.hidden_size, key_size)
        self.o_proj = Linear(query_size, config.hidden_size)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        by_head = (*hidden.shape[:2], -1, self.head_dim)  # (batch, tokens, heads, head_dim)
        query = self.q_proj(hidden).view(by_head)
        key = self.k_proj(hidden).view(by_head)
        value = self.v_proj(hidden).view(by_head)
        attended = attend(chunk.rotate(query), chunk.rotate(key), value, chunk, self.spec)
        return self.o_proj(attended.flatten(2))


class MistralMLP(nn.Module):
    def __init__(self, config: MistralConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)
        self.gate = Gate(config.hidden_act)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.gate(self.gate_proj(hidden), self.up_proj(hidden)))


# These keep no Python state from one call to the next, so a decode step may be recorded and replayed.
replayable(MistralForCausalLM, MistralModel, MistralDecoderLayer, MistralAttention, MistralMLP)
