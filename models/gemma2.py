"""Gemma-2: Llama with alternating windows, soft-capped scores and logits, and a norm on each side of a block."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from .modeling_common.attention import AttentionSpec, Chunk, attend
from .modeling_common.causal_lm import CausalLM, replayable
from .modeling_common.config import ModelConfig
from .modeling_common.layers import Embedding, Gate, Linear, RMSNorm, soft_cap


@dataclass(init=False)
class Gemma2Config(ModelConfig):
    model_type = "gemma2"
    overflows_float16 = True

    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 8192
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: float = 256  # not always head_dim: 27B has 144
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None  # None: layers 0, 2, 4... slide
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0

    @property
    def layer_windows(self) -> list[int | None]:
        alternating = [
            "full_attention" if layer % 2 else "sliding_attention" for layer in range(self.num_hidden_layers)
        ]
        return self.windows_of(self.sliding_window, self.layer_types or alternating)


class Gemma2ForCausalLM(CausalLM):
    config_class = Gemma2Config
    tp_plan: ClassVar = {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "columns"),
        **dict.fromkeys(("o_proj", "down_proj"), "rows"),
    }

    def __init__(self, config: Gemma2Config) -> None:
        super().__init__(config, Gemma2Model)

    def logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.lm_head(hidden), self.config.final_logit_softcapping)


class Gemma2Model(nn.Module):
    def __init__(self, config: Gemma2Config) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, scale=config.hidden_size**0.5)
        self.layers = nn.ModuleList(Gemma2DecoderLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = Gemma2Norm(config)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        """From embeddings to final states, both (batch, tokens, hidden_size)."""
        for layer in self.layers:
            hidden = layer(chunk.observe(hidden), chunk)
        return self.norm(hidden)


class Gemma2DecoderLayer(nn.Module):
    def __init__(self, config: Gemma2Config, layer: int) -> None:
        super().__init__()
        self.self_attn = Gemma2Attention(config, layer)
        self.mlp = Gemma2MLP(config)
        self.input_layernorm = Gemma2Norm(config)
        self.post_attention_layernorm = Gemma2Norm(config)  # on attention's output; Llama's is on the MLP's input
        self.pre_feedforward_layernorm = Gemma2Norm(config)
        self.post_feedforward_layernorm = Gemma2Norm(config)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        hidden = hidden + self.post_attention_layernorm(self.self_attn(self.input_layernorm(hidden), chunk))
        return hidden + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(hidden)))


class Gemma2Attention(nn.Module):
    def __init__(self, config: Gemma2Config, layer: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.spec = AttentionSpec(
            layer,
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.layer_windows[layer],
            softcap=config.attn_logit_softcapping,
        )
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_size, bias=config.attention_bias)
        self.k_proj = Linear(config.hidden_size, key_size, bias=config.attention_bias)
        self.v_proj = Linear(config.hidden_size, key_size, bias=config.attention_bias)
        self.o_proj = Linear(query_size, config.hidden_size, bias=config.attention_bias)

    def forward(self, hidden: Tensor, chunk: Chunk) -> Tensor:
        by_head = (*hidden.shape[:2], -1, self.head_dim)  # (batch, tokens, heads, head_dim)
        query = self.q_proj(hidden).view(by_head)
        key = self.k_proj(hidden).view(by_head)
        value = self.v_proj(hidden).view(by_head)
        attended = attend(chunk.rotate(query), chunk.rotate(key), value, chunk, self.spec)
        return self.o_proj(attended.flatten(2))


class Gemma2MLP(nn.Module):
    def __init__(self, config: Gemma2Config) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)
        self.gate = Gate(config.hidden_activation)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.gate(self.gate_proj(hidden), self.up_proj(hidden)))


class Gemma2Norm(RMSNorm):
    def __init__(self, config: Gemma2Config) -> None:
        super().__init__(config.hidden_size, config.rms_norm_eps, weight_offset=1.0)  # weights are stored minus one


# These keep no Python state from one call to the next, so a decode step may be recorded and replayed.
replayable(Gemma2ForCausalLM, Gemma2Model, Gemma2DecoderLayer, Gemma2Attention, Gemma2MLP)
