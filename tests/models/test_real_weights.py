"""SmolLM2-135M-Instruct against transformers."""

import pytest
import torch
import transformers

from fa_models import AutoModelForCausalLM, AutoTokenizer
from tests.smollm import NAME

pytestmark = pytest.mark.smollm
IMPLEMENTATIONS = ("flash_attention_2", "sdpa", "eager")


@pytest.fixture(scope="module")
def oracle():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    chat = [{"role": "user", "content": "List three rivers of Europe, and say where each one ends."}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def resave(llama, family, folder):
    """The same weights as another family's checkpoint, with a window shorter than the prompt."""
    shared = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    shared += " rms_norm_eps rope_parameters tie_word_embeddings bos_token_id eos_token_id pad_token_id"
    values = {name: llama.config.to_dict()[name] for name in shared.split()}
    config = transformers.AutoConfig.for_model(family, sliding_window=24, **values)
    state = llama.state_dict()
    if family == "phi3":
        for layer in range(config.num_hidden_layers):
            for block, parts in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
                prefix, fused = f"model.layers.{layer}.{block}.", "qkv" if block == "self_attn" else "gate_up"
                state[f"{prefix}{fused}_proj.weight"] = torch.cat(
                    [state.pop(f"{prefix}{p}_proj.weight") for p in parts]
                )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.load_state_dict(state)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "phi3"))]
)
def test_greedy_tokens_in_float32(oracle, prompt, family, tmp_path):
    source, peer = (NAME, oracle) if family == "llama" else (tmp_path, resave(oracle, family, tmp_path))
    expected = peer.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for implementation in IMPLEMENTATIONS:
        model.set_attn_implementation(implementation)
        assert model.generate(prompt, max_new_tokens=24, cache_implementation="static").tolist() == expected.tolist()


def test_bfloat16_error_is_close_to_transformers_own(oracle, prompt):
    model = AutoModelForCausalLM.from_pretrained(NAME)
    assert model.dtype == torch.bfloat16
    ids = model.generate(prompt, min_new_tokens=32, max_new_tokens=32)
    exact = oracle(ids).logits
    with torch.no_grad():
        theirs = (transformers.AutoModelForCausalLM.from_pretrained(NAME)(ids).logits - exact).abs().mean()
    for implementation in IMPLEMENTATIONS:
        model.set_attn_implementation(implementation)
        first = model(prompt, use_cache=True)
        steps = [model(token, cache=first.cache).logits for token in ids[:, prompt.shape[1] :].split(1, dim=1)]
        ours = (torch.cat([first.logits, *steps], dim=1) - exact).abs().mean()
        print(f"{implementation}: {ours:.4f} against transformers' {theirs:.4f}")
        assert ours <= 1.25 * theirs


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def their_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize("stops", [["River"], ["ver o", "2."], ["\n"], ["assistant\n1"], ["rivers of Europe, and"]])
def test_stop_strings(model, oracle, tokenizer, their_tokenizer, prompt, stops):
    settings = {"stop_strings": stops, "max_new_tokens": 16}
    expected = oracle.generate(prompt, tokenizer=their_tokenizer, **settings)
    assert model.generate(prompt, tokenizer=tokenizer, **settings).tolist() == expected.tolist()
