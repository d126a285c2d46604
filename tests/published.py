"""The values that matter in published config.json files, in the spelling that each file uses.

They are their publishers' work: Meta (Llama, Code Llama), the TinyLlama project, DeepSeek, Mistral AI, Microsoft (Phi)
and Google (Gemma). LongRoPE's factors are not theirs: each list runs evenly between the published list's two ends.
"""

import torch

COLUMNS = (
    "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim max_position_embeddings rope_theta"
)


def row(*columns, **others):
    """A column of None is a key that the file lacks."""
    return {name: value for name, value in zip(COLUMNS.split(), columns, strict=True) if value is not None} | others


def llama3(factor):
    rope = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_scaling": {"rope_type": "llama3", "factor": factor, **rope}}


def longrope(short, long):
    short, long = (torch.linspace(*ends, 48).tolist() for ends in (short, long))
    rope = {"type": "longrope", "short_factor": short, "long_factor": long}
    return {"rope_scaling": rope, "original_max_position_embeddings": 4096, "sliding_window": 262144}


EPS, TIED = {"rms_norm_eps": 1e-5}, {"tie_word_embeddings": True}
LINEAR = {"rope_scaling": {"type": "linear", "factor": 4.0}}
PHI_4_MINI = {"partial_rotary_factor": 0.75, **TIED, **longrope((1, 1), (1, 47.77))}

CONFIGS = {
    "Llama-2-7b": row("llama", 32000, 4096, 11008, 32, 32, None, None, 2048, None, **EPS),
    "CodeLlama-7b": row("llama", 32016, 4096, 11008, 32, 32, 32, None, 16384, 1000000, **EPS, rope_scaling=None),
    "Llama-3.1-8B": row("llama", 128256, 4096, 14336, 32, 32, 8, None, 131072, 5e5, **EPS, **llama3(8.0)),
    "Llama-3.2-1B": row("llama", 128256, 2048, 8192, 16, 32, 8, 64, 131072, 5e5, **EPS, **llama3(32.0), **TIED),
    "TinyLlama-1.1B": row("llama", 32000, 2048, 5632, 22, 32, 4, None, 2048, 1e4, **EPS),
    "deepseek-coder-6.7b": row("llama", 32256, 4096, 11008, 32, 32, 32, None, 16384, 100000, **LINEAR),
    "Mistral-7B-v0.1": row("mistral", 32000, 4096, 14336, 32, 32, 8, None, 32768, 1e4, **EPS, sliding_window=4096),
    "Mistral-Nemo": row("mistral", 131072, 5120, 14336, 40, 32, 8, 128, 128000, 1e6, **EPS, sliding_window=None),
    "Ministral-8B": row("mistral", 131072, 4096, 12288, 36, 32, 8, 128, 32768, 1e8, **EPS, sliding_window=32768),
    "Phi-3-medium-4k": row("phi3", 32064, 5120, 17920, 40, 40, 10, None, 4096, 1e4, sliding_window=2047),
    "Phi-3.5-mini": row("phi3", 32064, 3072, 8192, 32, 32, 32, None, 131072, 1e4, **longrope((1, 2.84), (1.08, 64.84))),
    "Phi-4-mini": row("phi3", 200064, 3072, 8192, 32, 24, 8, None, 131072, 1e4, **PHI_4_MINI),
    "gemma-2-2b": row("gemma2", 256000, 2304, 9216, 26, 8, 4, 256, 8192, 1e4, cache_implementation="hybrid"),
    "gemma-2-9b": row("gemma2", 256000, 3584, 14336, 42, 16, 8, 256, 8192, 1e4),
    "gemma-2-27b": row("gemma2", 256000, 4608, 36864, 46, 32, 16, 128, 8192, 1e4, query_pre_attn_scalar=144),
}
