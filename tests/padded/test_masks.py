"""Padding, 4-D masks and positions, as `forward` takes them."""

import pytest
import torch
import transformers
from transformers.masking_utils import create_sliding_window_causal_mask

from tests import runners, tiny
from tests.runners import on_flash

TOKENS = tiny.tokens(10)
IDS = torch.tensor([TOKENS])
FLASH = runners.CPU[0]


@pytest.mark.parametrize("dtype", runners.HALF_TOLERANCE, ids=str)
@pytest.mark.parametrize("implementation", [runners.FLASH, "sdpa", "eager"])
def test_left_padding_makes_no_nan_in_half_precision(family, implementation, dtype):
    runner, rows = runners.Runner("half", implementation, dtype=dtype), [tiny.tokens(6), tiny.tokens(1, seed=1)]
    model = runner.load(family)
    cache = runner.cache(model, batch=2)
    for options in ({}, {"past_key_values": cache}):
        logits = model(*tiny.pad(rows, "left"), **options).logits
        assert all(tensor.isfinite().all() for tensor in (logits, *cache.buffers()))
        for i, row in enumerate(rows):
            runner.assert_close(logits[i, -len(row) :], tiny.reference(family, row))


@on_flash
@pytest.mark.parametrize("prompt_length", [3, 9], ids=["within the window", "past the window"])
@pytest.mark.parametrize("made_for", ["sdpa", "eager", "4.x"])
def test_mistral_on_flash_takes_the_4d_mask_of_a_static_cache(runner, prompt_length, made_for):
    model = runner.load("mistral")
    oracle = type(tiny.oracle("mistral")).from_pretrained(
        tiny.checkpoint("mistral"), attn_implementation="sdpa" if made_for == "sdpa" else "eager"
    )
    rows = [tiny.tokens(prompt_length + 5), tiny.tokens(prompt_length + 3, seed=1)]
    ids, mask = tiny.pad(rows, "left")
    cache, their_cache = runner.cache(model, batch=2), transformers.StaticCache(oracle.config, max_cache_len=32)

    logits, end = [], 0
    for piece in ids.split([prompt_length, 1, 1, 1, 1, 1], dim=1):
        start, end = end, end + piece.shape[1]
        if made_for == "4.x":  # additive, and as wide as the whole cache
            age = torch.arange(start, end)[:, None] - torch.arange(32)
            seen = (
                (age >= 0)
                & (age < tiny.WINDOW)
                & torch.nn.functional.pad(mask, (0, 32 - mask.shape[1])).bool()[:, None, None]
            )
            mask_4d = torch.where(seen, 0, torch.finfo(torch.float32).min)
        else:
            embeddings = oracle.model.embed_tokens(piece)
            mask_4d = create_sliding_window_causal_mask(oracle.config, embeddings, mask[:, :end], their_cache)
            with torch.no_grad():
                oracle(piece, mask[:, :end], None, their_cache)
        assert mask_4d.dim() == 4
        logits.append(model(piece.to(runner.device), mask_4d.to(runner.device), past_key_values=cache).logits)
    for i, row in enumerate(rows):
        runner.assert_close(torch.cat(logits, dim=1)[i, -len(row) :], tiny.reference("mistral", row))


def test_a_4d_mask_without_its_diagonal_is_not_taken_for_padding():
    with pytest.raises(ValueError, match="4-D attention_mask"):
        FLASH.load("llama")(IDS, torch.ones(1, 1, 10, 10, dtype=torch.bool).tril(-1), use_cache=True)


def test_position_ids_of_any_strides_and_with_a_mask_in_any_order():
    ids, positions = IDS.expand(2, -1), torch.arange(20).view(10, 2).T % 7
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
    FLASH.assert_close(FLASH.load("llama")(ids, **inputs).logits, tiny.oracle("llama")(ids, **inputs).logits)
