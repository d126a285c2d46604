"""Faults that other libraries shipped, where no other test would show them."""

import gc
import shutil
import weakref

import pytest
import torch

from fa_models import AutoConfig, AutoModelForCausalLM, LlamaConfig
from fa_models.modeling_common.rope.frequencies import frequencies_of
from tests import published, runners, tiny


@pytest.mark.parametrize("capacity", [8, 9, 64])
def test_empty_slots_are_not_attended_to_and_a_full_cache_is_not_overrun(runner, capacity):
    model, tokens = runner.load("llama"), tiny.tokens(8)
    cache, logits = runner.cache(model, length=capacity), []
    for piece in runner.tensor([tokens]).split([3, 1, 1, 1, 1, 1], dim=1):
        with pytest.raises(ValueError, match=f"{capacity + 1} columns"):
            model(runner.tensor([[1] * (capacity + 1 - cache.get_seq_length())]), past_key_values=cache)
        logits.append(model(piece, past_key_values=cache).logits[0])
    runner.assert_close(torch.cat(logits), tiny.reference("llama", tokens))


@pytest.mark.parametrize(("family", "first_seen"), [("mistral", 6), ("phi3", 6), ("gemma2", 6), ("llama", 0)])
def test_the_first_layers_window_covers_exactly_its_keys(runner, family, first_seen):
    model = runner.load(family, num_hidden_layers=1)
    ids = runner.tensor([tiny.tokens(10)] * 11)
    ids.fill_diagonal_(0)  # row i edits token i, and the last row none
    logits = model(ids, past_key_values=runner.cache(model, batch=11)).logits[:, -1]
    assert ((logits[:10] - logits[10]).abs().amax(1) > 1e-4).tolist() == [i >= first_seen for i in range(10)]


def test_reset_clears_slots_that_are_not_finite(runner, family):
    model, rows = runner.load(family), [tiny.tokens(6), tiny.tokens(1, seed=1)]
    cache = runner.cache(model, batch=2)
    for buffer in cache.buffers():
        if buffer.is_floating_point():
            buffer.fill_(torch.nan)
    cache.reset()
    ids, mask = tiny.pad(rows, "left", device=runner.device)
    logits = torch.cat([model(ids[:, i : i + 3], mask[:, i : i + 3], cache=cache).logits for i in (0, 3)], dim=1)
    assert logits.isfinite().all()
    for i, row in enumerate(rows):
        runner.assert_close(logits[i, -len(row) :], tiny.reference(family, row))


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


def test_bfloat16_is_kept_and_an_overflow_in_float16_is_reported(tmp_path):
    model, ids = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("gemma2")), torch.tensor([tiny.tokens(5)])
    for projection in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        projection.weight.data *= 1000
    model.bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.dtype == torch.bfloat16
    assert model.generate(ids, max_new_tokens=3).shape == (1, 8)
    with pytest.warns(UserWarning, match="Prefer bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    for do_sample in (False, True):
        with pytest.raises(FloatingPointError, match="not finite"):
            model.generate(ids, max_new_tokens=3, do_sample=do_sample)


def test_an_idle_window_does_not_size_the_cache():
    runner = runners.CPU[0]
    cache = runner.cache(runner.load("phi3", sliding_window=262144), length=32)
    assert {buffer.shape[2] for buffer in cache.layers.buffers()} == {32}


def test_llama_3_2_is_not_scaled_as_3_1():
    frequencies, _ = frequencies_of(LlamaConfig(**published.CONFIGS["Llama-3.2-1B"]))
    assert frequencies[0, [0, -1]].tolist() == pytest.approx([1, 9.42e-8], rel=1e-3)


def test_casting_the_model_does_not_round_the_rope():
    folder, ids = tiny.checkpoint("llama"), torch.tensor([tiny.tokens(4)])
    models = AutoModelForCausalLM.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder, dtype="bf16")
    assert torch.equal(*(m.bfloat16()(ids, position_ids=torch.tensor([[0, 9, 900, 9000]])).logits for m in models))
    assert models[0].rope.frequencies.dtype == torch.float32


def test_dropping_the_cache_frees_it():
    model = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("llama"))
    out = model.generate(torch.tensor([[1, 2]]), max_new_tokens=4, return_dict_in_generate=True)
    keys = weakref.ref(out.past_key_values.layers[0].keys)
    del out
    gc.collect()
    assert keys() is None


def test_no_code_from_a_checkpoint_runs(tmp_path):
    shutil.copytree(tiny.checkpoint("phi3"), tmp_path, dirs_exist_ok=True)
    config = AutoConfig.from_pretrained(tmp_path)
    config.auto_map = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (tmp_path / "config.json").write_text(config.to_json_string())
    (tmp_path / "remote.py").write_text("raise SystemExit")
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)).__module__ == "fa_models.phi3"
