"""What transformers scripts do when they load a model, call it and keep a cache."""

import copy
import inspect

import pytest
import torch
import transformers

import fa_models
from fa_models import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache, cache_utils
from tests import runners, tiny

IDS = torch.tensor([tiny.tokens(8)])
assert_close = runners.CPU[0].assert_close


def load(family="llama", **options):
    return AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family), **options)


def expected(family="llama"):
    return tiny.oracle(family)(IDS).logits


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"device_map": "auto", "torch_dtype": "auto"}, torch.float32),
        ({"device_map": {"": "cpu"}, "dtype": "bfloat16"}, torch.bfloat16),
        pytest.param({"device_map": {"": 0}, "dtype": "bfloat16"}, torch.bfloat16, marks=pytest.mark.gpu),
        ({"device": torch.device("cpu"), "torch_dtype": torch.float16}, torch.float16),
        ({"trust_remote_code": True, "low_cpu_mem_usage": True, "use_safetensors": True}, torch.float32),
        ({"quantization_config": None, "load_in_8bit": False, "revision": None, "dtype": None}, torch.float32),
    ],
)
def test_loading_options(options, dtype):
    model = load(**options)
    assert (model.dtype, model.config.dtype, model.training) == (dtype, dtype, False)
    runners.Runner("loaded", "", dtype=dtype).assert_close(model(IDS.to(model.device)).logits, expected())


def test_config_overrides_as_keywords_or_a_config():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    config = AutoConfig.from_pretrained(tiny.checkpoint("llama"), rope_parameters=rope)
    for options in ({"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0}, {"config": config}):
        assert_close(load(**options)(IDS).logits[0], tiny.reference("llama", tiny.tokens(8), rope_scaling=rope))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config.*torchao"),
        ({"load_in_4bit": True}, "load_in_4bit.*torchao"),
        ({"load_in_8bit": True}, "load_in_8bit.*torchao"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "device_map.*tp_plan"),
        ({"device_map": {"": "disk"}}, "device_map.*tp_plan"),
        ({"device_map": "balanced"}, "device_map.*tp_plan"),
        ({"max_memory": {0: "8GiB"}}, "max_memory.*tp_plan"),
        ({"offload_folder": "offload"}, "offload_folder.*tp_plan"),
        ({"gguf_file": "model.gguf"}, "gguf_file.*safetensors"),
        ({"dtype": torch.int8}, "dtype"),
        ({"dtype": "float16", "torch_dtype": "bfloat16"}, "only one of dtype and torch_dtype"),
        ({"attn_implementation": "flex_attention"}, "flex_attention"),
        ({"rope_thetta": 5.0}, "Did you mean 'rope_theta'"),
    ],
)
def test_refusals_at_load(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        load(**options)


def test_the_models_attributes(family):
    model, theirs = load(family), tiny.oracle(family)
    assert type(model) is getattr(fa_models, type(theirs).__name__)
    assert (model.device, model.name_or_path) == (torch.device("cpu"), str(tiny.checkpoint(family)))
    assert model.config.model_type == model.config.to_dict()["model_type"] == family
    assert model.get_memory_footprint(return_buffers=False) == theirs.get_memory_footprint(return_buffers=False)
    assert_close(model.get_input_embeddings()(IDS), theirs.get_input_embeddings()(IDS))
    assert torch.equal(model.get_output_embeddings().weight, theirs.get_output_embeddings().weight)
    model.set_attn_implementation("eager")
    assert model.attention_kernel == "eager"
    assert_close(model(IDS).logits, expected(family))


def test_weights_assigned_to_a_model_built_on_the_meta_device(family):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny.checkpoint(family)))
        assert model(torch.ones(2, 3, dtype=torch.long)).logits.shape == (2, 3, tiny.VOCAB)
    model.load_state_dict(tiny.oracle(family).state_dict(), assign=True)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "gemma2")
    assert_close(model(IDS).logits, expected(family))


@runners.only(runners.CPU)
def test_autocast(runner, family):
    model, cache = runner.load(family), DynamicCache()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(IDS).logits, torch.cat([model(ids, cache=cache).logits for ids in IDS.split(7, dim=1)], dim=1)
    for logits in outputs:
        assert logits.dtype == torch.bfloat16
        runners.Runner("autocast", "", dtype=torch.bfloat16).assert_close(logits, expected(family))


def test_none_means_unset():
    model = load()
    unset = dict.fromkeys([*inspect.signature(model.forward).parameters, "token_type_ids"])
    assert_close(model(**unset | {"input_ids": IDS}).logits, expected())


def test_outputs_index_as_tuples_and_mappings():
    model = load()
    out = model(IDS, labels=IDS, use_cache=True)
    assert list(out) == ["loss", "logits", "past_key_values"]
    assert out[0] is out["loss"] is out.loss
    assert out[1:][0] is out[-2] is out.logits
    assert out.hidden_states is None
    (logits,) = model(IDS, return_dict=False)
    assert_close(logits, expected())


def test_a_cache_is_returned_only_when_asked_for():
    model = load()
    out = model(IDS[:, :5], use_cache=True)
    assert type(out.cache) is DynamicCache
    assert out.cache is out.past_key_values is out["cache"]
    assert_close(model(IDS[:, 5:], past_key_values=out.cache).logits, expected()[:, 5:])
    for name in ("past_key_values", "cache"):
        with pytest.raises(AttributeError, match="use_cache=True"):
            getattr(model(IDS), name)


@pytest.mark.parametrize("name", ["StaticCache", "HybridCache", "SlidingWindowCache"])
def test_a_copied_cache_is_independent_under_each_name(name):
    assert getattr(cache_utils, name) is getattr(fa_models, name) is StaticCache
    model = load("gemma2")
    cache = getattr(cache_utils, name)(
        config=model.config, batch_size=1, max_cache_len=8, device="cpu", dtype="float32"
    )
    model(IDS[:, :5], past_key_values=cache)
    twin = copy.deepcopy(cache)
    cache.reset()
    assert_close(model(IDS[:, 5:], past_key_values=twin).logits, expected("gemma2")[:, 5:])


def test_a_dynamic_cache_doubles():
    model, cache, sizes = load(), DynamicCache(), []
    for width in (256, 1, 255, 1):
        model(torch.ones(1, width, dtype=torch.long), past_key_values=cache, logits_to_keep=1)
        sizes.append(cache.get_max_cache_shape())
    assert sizes == [256, 512, 512, 1024]


def test_other_caches_are_refused():
    model = load()
    for cache in (transformers.DynamicCache(), ((IDS, IDS),)):
        with pytest.raises(TypeError, match="StaticCache or DynamicCache from fa_models"):
            model(IDS, past_key_values=cache)
    for cache_class in (StaticCache, DynamicCache):
        with pytest.raises(ValueError, match="offloaded"):
            cache_class(model.config, offloading=True)
    with pytest.raises(TypeError, match="positional"):  # 4.x put the batch size where 5.x puts the length
        StaticCache(model.config, 2, 64)
