"""A peer's speed means something only if it does the same work."""

import pytest
import torch

from fa_models import AutoConfig, AutoModelForCausalLM
from fa_models.scripts.bench.engines import Job

pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")

from fa_models.scripts.bench.engines.llama_cpp_engine import LlamaCppEngine
from fa_models.scripts.bench.gguf_file import write_gguf

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
MODELS = {
    "llama": {},
    "llama3": {"rope_scaling": LLAMA3_ROPE, "rope_theta": 5000.0, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "phi3": {"model_type": "phi3"},
    "phi3-longrope": {"model_type": "phi3", "rope_scaling": LONG_ROPE, "original_max_position_embeddings": 16},
    "gemma2": {
        "model_type": "gemma2",
        "tie_word_embeddings": True,
        "sliding_window": 8,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
}


@pytest.mark.parametrize(
    "name, dtype, setting, tolerance",
    [
        *((name, "float32", "plain-f32-16", 3e-3) for name in MODELS),  # llama.cpp's GELU is a table of fp16 values
        ("llama", "float16", "flash-f16-512", 1e-2),
        ("llama", "bfloat16", "plain-bf16-512", 3e-2),
    ],
)
def test_batched_logits_agree_with_ours(config_file, tmp_path, name, dtype, setting, tolerance):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(config_file(**MODELS[name]))
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).requires_grad_(False)
    for parameter in model.parameters():  # large enough for attention, and so for positions, to matter
        parameter += 0.1 * torch.randn_like(parameter)
    write_gguf(model, tmp_path / "model.gguf")
    ids = torch.randint(config.vocab_size, (3, 24))
    expected = model.float()(ids).logits

    prompts = ids[:, :20].tolist()
    engine = LlamaCppEngine(Job("llama.cpp", setting, str(tmp_path / "model.gguf"), dtype, "cpu", 1, prompts, 4))
    for start, end in [(0, 20), (20, 21), (21, 22), (22, 23)]:
        logits = torch.tensor(engine.forward(ids[:, start:end].tolist(), start))
        assert (logits - expected[:, end - 1]).norm() < tolerance * logits.norm()
    first, last = engine.generate(prompts, 4)  # from an emptied cache, or the positions would be refused
    assert 0 < first < last
