"""What scripts do to a model and its cache, beyond the main road."""

import pytest
import torch
from torch import nn

from fa_models import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache
from tests import runners, tiny

TOKENS = tiny.tokens(10)
IDS = torch.tensor([TOKENS])
FLASH = runners.CPU[0]


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


def test_wrapped_modules_run_move_and_stay_tied():
    model = FLASH.load("gemma2")
    for name in ("lm_head", "model.embed_tokens", "model.layers.0"):
        model.set_submodule(name, Wrapped(model.get_submodule(name)))
    FLASH.assert_close(model.double().float()(IDS).logits[0], tiny.reference("gemma2", TOKENS))
    model.to("meta")
    assert model.lm_head.inner.weight is model.model.embed_tokens.inner.weight


def test_a_config_gives_defaults_and_a_later_change_of_window_is_refused():
    config = AutoConfig.from_pretrained(tiny.checkpoint("mistral"), output_hidden_states=True)
    config._attn_implementation = "eager"
    model = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("mistral"), config=config)
    out = model(IDS, num_logits_to_keep=2)
    assert (model.attention_kernel, len(out.hidden_states), out.logits.shape[1]) == ("eager", 3, 2)
    with pytest.raises(KeyError, match="use_cache=True"):
        out["past_key_values"]
    model.config.sliding_window = None
    with pytest.raises(ValueError, match="from_pretrained"):
        model(IDS)


def test_position_ids_of_any_strides_and_with_a_mask_in_any_order():
    ids, positions = IDS.expand(2, -1), torch.arange(20).view(10, 2).T % 7
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
    FLASH.assert_close(FLASH.load("llama")(ids, **inputs).logits, tiny.oracle("llama")(ids, **inputs).logits)
    with pytest.raises(ValueError, match="Packed"):
        FLASH.load("llama")(IDS, position_ids=torch.arange(0, 20, 2)[None], use_cache=False)


@runners.only(runners.CPU)
def test_cropping_away_keys_that_are_not_finite(runner):
    model, (ids, mask) = runner.load("llama"), tiny.pad([TOKENS[:9], TOKENS[:3]], "left")
    cache = model(ids, mask, use_cache=True).cache
    model(inputs_embeds=torch.full((2, 3, 64), torch.nan), cache=cache)
    cache.crop(9)
    logits = model(torch.tensor([TOKENS[9:], TOKENS[3:4]]), cache=cache).logits
    runner.assert_close(logits[:, 0], tiny.reference("llama", TOKENS)[[9, 3]])


def test_a_refused_call_leaves_no_trace_on_the_cache():
    model = FLASH.load("llama")
    cache = StaticCache(model.config, max_cache_len=12)
    with pytest.raises(ValueError, match="out of range"):
        model(IDS + tiny.VOCAB, cache=cache)
    model(IDS.expand(2, -1), cache=cache)  # the refused batch of one did not fix its size
    with pytest.raises(ValueError, match="max_cache_len"):
        model(IDS, cache=cache, cache_position=torch.arange(3))
    model(IDS[:, 2:3], cache=cache, cache_position=torch.tensor([2]))  # nor are positions ignored
    assert cache.get_seq_length() == 3


def test_a_used_dynamic_cache_takes_no_new_rows():
    model, cache = FLASH.load("llama"), DynamicCache()
    model(IDS, cache=cache)
    with pytest.raises(ValueError, match="2 rows can't continue a cache of 1"):
        model(IDS.expand(2, -1), cache=cache)


def test_a_4d_mask_without_its_diagonal_is_not_taken_for_padding():
    with pytest.raises(ValueError, match="4-D attention_mask"):
        FLASH.load("llama")(IDS, torch.ones(1, 1, 10, 10, dtype=torch.bool).tril(-1), use_cache=True)


def test_compiled_sdpa_holds_no_capped_scores_of_the_length_squared(monkeypatch):
    monkeypatch.setattr("fa_models.modeling_common.backends.sdpa.CPU_BLOCK_ELEMENTS", 2**14)
    runner, tokens, sizes = runners.CPU[1], tiny.tokens(300), []
    model = runner.load("gemma2")

    def note_sizes(graph, _):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        sizes.extend(value.numel() for value in values if isinstance(value, torch.Tensor))
        return graph

    torch.compiler.reset()
    forward = torch.compile(model.forward, fullgraph=True, backend=note_sizes)
    logits = forward(torch.tensor([tokens]), cache=runner.cache(model, length=320)).logits
    runner.assert_close(logits[0], tiny.reference("gemma2", tokens))
    assert max(sizes) < 300 * 300
