"""A model is an ordinary `nn.Module`, with the attributes that transformers scripts read."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import fa_models
from fa_models import AutoConfig, AutoModelForCausalLM, DynamicCache, GenerationConfig, StaticCache
from tests import runners, tiny
from tests.integrations.checks import assert_generates_as

TOKENS = tiny.tokens(10)
IDS = torch.tensor([TOKENS])
FLASH = runners.CPU[0]


def test_the_models_attributes(family):
    model, theirs = tiny.load(family), tiny.oracle(family)
    assert type(model) is getattr(fa_models, type(theirs).__name__)
    assert (model.device, model.name_or_path) == (torch.device("cpu"), str(tiny.checkpoint(family)))
    assert model.config.model_type == model.config.to_dict()["model_type"] == family
    assert model.get_memory_footprint(return_buffers=False) == theirs.get_memory_footprint(return_buffers=False)
    FLASH.assert_close(model.get_input_embeddings()(IDS), theirs.get_input_embeddings()(IDS))
    assert torch.equal(model.get_output_embeddings().weight, theirs.get_output_embeddings().weight)
    model.set_attn_implementation("eager")
    assert model.attention_kernel == "eager"
    FLASH.assert_close(model(IDS).logits, tiny.oracle(family)(IDS).logits)


def test_weights_assigned_to_a_model_built_on_the_meta_device(family):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny.checkpoint(family)))
        assert model(torch.ones(2, 3, dtype=torch.long)).logits.shape == (2, 3, tiny.VOCAB)
    model.load_state_dict(tiny.oracle(family).state_dict(), assign=True)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "gemma2")
    FLASH.assert_close(model(IDS).logits, tiny.oracle(family)(IDS).logits)


@runners.only(runners.CPU)
def test_autocast(runner, family):
    model, cache = runner.load(family), DynamicCache()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(IDS).logits, torch.cat([model(ids, cache=cache).logits for ids in IDS.split(7, dim=1)], dim=1)
    for logits in outputs:
        assert logits.dtype == torch.bfloat16
        runners.Runner("autocast", "", dtype=torch.bfloat16).assert_close(logits, tiny.oracle(family)(IDS).logits)


def test_none_means_unset():
    model = tiny.load()
    unset = dict.fromkeys([*inspect.signature(model.forward).parameters, "token_type_ids"])
    FLASH.assert_close(model(**unset | {"input_ids": IDS}).logits, tiny.oracle("llama")(IDS).logits)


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


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_is_copied_and_pickled_after_it_has_generated(family, clone):
    model = tiny.load(family)
    model.generate(IDS, past_key_values=StaticCache(model.config), max_new_tokens=4)
    twin = clone(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert_generates_as(twin, tiny.oracle(family))
    assert (twin.lm_head.weight is twin.model.embed_tokens.weight) == twin.config.tie_word_embeddings


def test_base_model_gives_the_final_states(family):
    model, (ids, mask) = tiny.load(family), tiny.pad([TOKENS, TOKENS[:4]], "right")
    states, expected = (each.base_model(ids, mask)[0][mask == 1] for each in (model, tiny.oracle(family)))
    FLASH.assert_close(states, expected)
    assert model.get_decoder().layers is model.model.layers
    model.base_model.requires_grad_(False)
    assert model.num_parameters(only_trainable=True) == (0 if family == "gemma2" else model.lm_head.weight.numel())


def test_base_model_can_be_edited_and_copied():
    model = tiny.load()
    model.base_model.norm = norm = torch.nn.Identity()
    assert model.model.norm is norm
    assert torch.equal(copy.deepcopy(model.base_model)(IDS)[0], model.base_model(IDS)[0])


def test_assignments_to_the_config_are_honoured_or_refused():
    model = tiny.load()
    assert model.config.is_encoder_decoder is False
    model.config.update({"return_dict": False, "_attn_implementation": "eager"})
    assert type(model(IDS)) is tuple and model.attention_kernel == "eager"
    model.lm_head.register_forward_hook(lambda *_: None)  # `generate` now calls `forward`
    assert_generates_as(model, tiny.oracle("llama"))
    with pytest.raises(ValueError, match="is_causal=False"):
        model.config.is_causal = False


def test_a_config_by_its_path_and_a_generation_config_at_load():
    options = {"config": tiny.checkpoint("llama", rms_norm_eps=0.5), "generation_config": GenerationConfig(top_k=3)}
    model = tiny.load(**options)
    assert (model.config.rms_norm_eps, model.generation_config.top_k) == (0.5, 3)


def test_model_tags_belong_to_one_model():
    model = tiny.load()
    model.add_model_tags("sft")
    model.add_model_tags(["trl", "sft"])
    assert (model.model_tags, tiny.load().model_tags) == (["sft", "trl"], None)
