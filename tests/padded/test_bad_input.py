"""Bad input gets an error that names the cause, before any work, and leaves the model and the cache as they were."""

import pytest
import torch
import transformers

from fa_models import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache
from tests import tiny

PROMPT, NEXT = tiny.pad([tiny.tokens(4), tiny.tokens(2, seed=1)], "left"), torch.tensor([[5, 6], [7, 8]])


@pytest.fixture
def model():
    """It fails the test if it computes anything while `is_idle`."""
    model = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("llama"))
    model.is_idle = True
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("work was done") if model.is_idle else None)
    return model


@pytest.fixture
def cache(model):
    """It holds PROMPT, and must still do so after the test."""
    cache, model.is_idle = StaticCache(model.config, max_cache_len=8), False
    model(*PROMPT, past_key_values=cache)
    before, model.is_idle = [buffer.clone() for buffer in cache.buffers()], True
    yield cache
    model.is_idle = False
    assert all(map(torch.equal, cache.buffers(), before))
    expected = tiny.reference("llama", [*tiny.tokens(2, seed=1), 7, 8])[2:]
    torch.testing.assert_close(model(NEXT, past_key_values=cache).logits[1], expected, atol=1e-4, rtol=0)


def ones(*shape, dtype=torch.long):
    return torch.ones(shape, dtype=dtype)


BAD_PROMPTS = [
    ({"input_ids": torch.tensor([[5, 128], [7, 8]])}, "token id 128.*vocab_size of 128"),
    ({"input_ids": torch.tensor([[5, 6], [-1, 8]])}, "token id -1"),
    ({"input_ids": ones(2, 0)}, "empty"),
    ({"input_ids": NEXT[0]}, r"\(batch, tokens\), not \(2,\)"),
    ({"input_ids": NEXT.float()}, "input_ids.*float32"),
    ({"input_ids": NEXT.tolist()}, "not a list.*return_tensors"),
    ({"input_ids": ones(3, 2)}, "3 rows.*max_batch_size of 2"),
    ({"input_ids": ones(2, 9)}, r"(13|10) columns are needed.*max_cache_len is 8"),
    ({"attention_mask": ones(2, 1)}, r"attention_mask has shape \(2, 1\)"),
    ({"attention_mask": ones(2, 5)}, r"attention_mask has shape \(2, 5\)"),
    ({"attention_mask": ones(1, 2)}, r"attention_mask has shape \(1, 2\)"),
    ({"attention_mask": ones(2, 2, 2)}, r"attention_mask has shape \(2, 2, 2\)"),
    ({"attention_mask": 2 * ones(2, 2)}, "only 1.*and 0"),
    ({"attention_mask": [[1, 1], [1, 1]]}, "attention_mask.*not a list"),
    ({"atention_mask": ones(2, 2)}, "no argument 'atention_mask'"),
]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *BAD_PROMPTS,
        ({"input_ids": None}, "exactly one"),
        ({"input_ids": NEXT.to("meta")}, "device meta"),
        ({"inputs_embeds": torch.ones(2, 2, 64)}, "exactly one"),
        ({"input_ids": None, "inputs_embeds": torch.ones(2, 2, 63)}, r"\(batch, tokens, 64\)"),
        ({"input_ids": None, "inputs_embeds": torch.ones(2, 2, 64).half()}, "inputs_embeds.*float16"),
        ({"attention_mask": ones(2, 6)}, "disagrees with the cache"),
        ({"position_ids": ones(2, 6)}, "position_ids"),
        ({"cache_position": torch.tensor([3, 5])}, "count up"),
        ({"cache_position": torch.tensor([-1, 0])}, "count up"),
        ({"cache_position": [4, 5]}, "cache_position.*not a list"),
        ({"cache_position": torch.tensor([0, 1]), "input_ids": NEXT + 999}, "token id"),  # it must not rewind first
        ({"labels": ones(2, 3)}, "labels must have"),
        ({"labels": NEXT + 122}, "labels holds 128"),
        ({"logits_to_keep": -1}, "logits_to_keep"),
        ({"logits_to_keep": torch.tensor([2])}, "logits_to_keep holds 2"),
        ({"output_attentions": True}, "eager"),
        ({"cache": DynamicCache()}, "only one of past_key_values and cache"),
    ],
)
def test_forward(model, cache, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        model(**{"input_ids": NEXT, "past_key_values": cache, **arguments})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *BAD_PROMPTS,
        ({"attention_mask": torch.tensor([[1, 1], [0, 0]])}, "Row 1.*all padding"),
        ({"max_new_tokens": 8}, "9 columns are needed.*max_cache_len is 8"),
        ({"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
    ],
)
def test_generate(model, cache, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        model.generate(**{"input_ids": NEXT, "past_key_values": cache, "max_new_tokens": 2, **arguments})


@pytest.mark.parametrize("rows", [[0, 2], [-1, 0], [0, 1, 1], [], [[0, 1]], [0.0, 1.0], [True, False]])
def test_reorder_cache(cache, rows):
    with pytest.raises(ValueError, match="row numbers"):
        cache.reorder_cache(rows)


def test_crop(cache):
    with pytest.raises(TypeError, match="integer"):
        cache.crop(2.5)


def test_a_fully_masked_row_without_a_cache(model):
    with pytest.raises(ValueError, match="hides every token of a row"):
        model(NEXT, torch.tensor([[1, 1], [0, 0]]))


CAUSAL = ones(6, 6, dtype=torch.bool).tril()
MASKS = {
    "bidirectional": ones(6, 6, dtype=torch.bool),
    "prefix": CAUSAL | (torch.arange(6) < 3),
    "packed documents": torch.block_diag(CAUSAL[:3, :3], CAUSAL[:3, :3]),
    "a window that the model lacks": CAUSAL.triu(-2),
    "a bias": torch.where(CAUSAL, -0.1 * torch.arange(6), -torch.inf),
    "ones and zeros as floats": CAUSAL.float(),
    "integers": CAUSAL.long(),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_4d_mask_that_says_more_than_causal_and_padding(model, name):
    with pytest.raises(ValueError, match="4-D attention_mask"):
        model(ones(1, 6), MASKS[name][None, None])


@pytest.mark.parametrize("is_allocated", [True, False])
@pytest.mark.parametrize(
    ("family", "overrides", "options", "cause"),
    [
        ("mistral", {}, {}, "another model.*mistral"),
        ("llama", {"num_hidden_layers": 3}, {}, "another model.*'num_hidden_layers': 3"),
        ("llama", {"num_key_value_heads": 4}, {}, "another model"),
        ("llama", {}, {"dtype": torch.bfloat16}, "bfloat16.*but the model has torch.float32"),
        ("llama", {}, {"device": "meta"}, "device meta"),
    ],
)
def test_a_cache_built_for_something_else(model, family, overrides, options, cause, is_allocated):
    config = AutoConfig.from_pretrained(tiny.checkpoint(family), **overrides)
    complete = {"max_batch_size": 2, "device": "cpu", "dtype": torch.float32} if is_allocated else {}
    for call in (model, model.generate):
        with pytest.raises(ValueError, match=cause):
            call(NEXT, past_key_values=StaticCache(config, **complete | options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_cache_len": 0}, "max_cache_len"),
        ({"max_cache_len": 8.0}, "max_cache_len"),
        ({"max_batch_size": -1}, "max_batch_size"),
        ({"max_cache_len": 10**9}, "would need 512,000,000,000 bytes.*limits"),
        ({"max_batch_size": 10**9, "max_cache_len": 10}, "would need 5,120,000,000,000 bytes.*limits"),
        ({"config": transformers.LlamaConfig()}, "from fa_models, not a transformers"),
        ({"max_cache_length": 8}, "max_cache_length"),
    ],
)
def test_making_a_cache(model, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        StaticCache(**{"config": model.config, **options})


def test_training_with_attention_dropout(model):
    model.config.attention_dropout = 0.1
    with pytest.raises(ValueError, match="attention_dropout"):
        model.train()(NEXT)
