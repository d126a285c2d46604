"""A setting is honoured or refused by name, wherever it comes from."""

import inspect
import json
import shutil

import pytest
import torch
import transformers

from fa_models import AutoModelForCausalLM, GenerationConfig
from fa_models.modeling_common.engine.refusals import ONLY_HOW, REFUSED
from fa_models.modeling_common.engine.settings import KNOWN
from tests import tiny
from tests.step import watching

IDS = torch.tensor([tiny.tokens(5), tiny.tokens(5, seed=1)])


def with_file(folder, values, name="generation_config.json"):
    path = shutil.copytree(tiny.checkpoint("llama"), folder / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return AutoModelForCausalLM.from_pretrained(path.parent)


def test_every_setting_and_argument_of_transformers_is_known():
    theirs = {*transformers.GenerationConfig().to_dict(), *inspect.signature(tiny.oracle("llama").generate).parameters}
    unknown = theirs - KNOWN - {*inspect.signature(tiny.load().generate).parameters, "kwargs", "transformers_version"}
    assert not [name for name in unknown if not name.startswith("_")]


NEEDS = {
    "num_beam_groups": {"num_beams": 2},
    "low_memory": {"num_beams": 2},
    "compile_config": {"cache_implementation": "static"},
    **{name: {"do_sample": True} for name in ("top_h", "epsilon_cutoff", "eta_cutoff")},
    **{name: {"return_dict_in_generate": True} for name in ("output_attentions", "output_hidden_states")},
}


def test_a_refused_setting_is_named_as_an_argument_an_assignment_and_a_key_in_a_file(tmp_path):
    model = tiny.load()
    for name in REFUSED.keys() - inspect.signature(model.generate).parameters.keys():
        (tmp_path / "generation_config.json").write_text(json.dumps({name: 2}))
        ways = [(GenerationConfig(), {name: 2}), (GenerationConfig(**{name: 2}), {})]
        if name not in ONLY_HOW:
            ways.append((GenerationConfig.from_pretrained(tmp_path), {}))
        for model.generation_config, arguments in ways:
            with pytest.raises(ValueError, match=f"^{name} is not supported"):
                model.generate(IDS, **NEEDS.get(name, {}), **arguments)


@pytest.mark.parametrize(
    "values",
    [
        {"top_k": -1, "top_p": 1.5, "temperature": 0, "typical_p": 0, "eta_cutoff": 0.001, "top_h": 0.4},
        {"num_beam_groups": 2, "diversity_penalty": 1.0, "length_penalty": "none", "low_memory": True},
        {"penalty_alpha": 0.6, "top_k": 1, "forced_bos_token_id": 1, "decoder_start_token_id": 1},
        {"cache_implementation": "offloaded", "cache_config": {"batch_size": 1}, "use_mtp": True, "use_cache": False},
        {"cache_implementation": "static", "max_cache_len": 300, "compile_config": {"fullgraph": True}},
        {"bad_words_ids": [], "force_words_ids": [], "suppress_tokens": [], "sequence_bias": {}, "max_length": -1},
        {"output_attentions": True, "prompt_lookup_num_tokens": 3, "seed": -1, "min_length": -1, "chat_format": "x"},
        {"max_matching_ngram_size": 0, "prompt_lookup_num_tokens": -1, "max_cache_len": 0, "prefill_chunk_size": -1},
        {"num_assistant_tokens": -1, "num_assistant_tokens_schedule": "other", "assistant_confidence_threshold": -1},
    ],
    ids=str,
)
def test_keys_that_change_no_token_never_stop_a_checkpoint(tmp_path, values):
    assert torch.equal(
        with_file(tmp_path, values).generate(IDS, max_new_tokens=3), tiny.load().generate(IDS, max_new_tokens=3)
    )


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_a_token_id_may_be_written_as_a_float(tmp_path, name):
    tokens = tiny.load().generate(IDS[:1])
    eos = float(tokens[0, 5])
    model = with_file(tmp_path, {"eos_token_id": eos, "pad_token_id": 0.0}, name)
    assert json.dumps(model.generation_config.eos_token_id).strip("[]") == str(int(eos))
    assert model.generate(IDS[:1]).tolist() == tokens[:, :6].tolist()
    assert tiny.load().generate(IDS[:1], eos_token_id=eos).tolist() == tokens[:, :6].tolist()


def test_a_saved_config_is_read_back_here_and_by_transformers(tmp_path):
    config = GenerationConfig(
        max_new_tokens=4, sequence_bias={(7,): 3.0}, suppress_tokens=range(5), eos_token_id=torch.tensor([8, 9])
    )
    config.save_pretrained(tmp_path / "new", "other.json")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["other.json"]
    assert GenerationConfig.from_pretrained(tmp_path / "new", "other.json") == config
    config.save_pretrained(tmp_path)
    expected = tiny.oracle("llama").generate(IDS, transformers.GenerationConfig.from_pretrained(tmp_path))
    assert torch.equal(tiny.load().generate(IDS, config), expected)


def test_disable_compile_turns_replay_off():
    model, results = tiny.load(), []
    for settings in ({}, {"disable_compile": True}, {"disable_compile": True, "compile": True}):
        with watching.tape_replays() as replays:
            results.append(model.generate(IDS, max_new_tokens=6, **settings).tolist())
        assert replays.called == (not settings)
    assert results[0] == results[1] == results[2]


def test_max_cache_len_sizes_a_static_cache():
    settings = {"cache_implementation": "static", "max_cache_len": 512, "return_dict_in_generate": True}
    assert tiny.load().generate(IDS, max_new_tokens=1, **settings).past_key_values.max_cache_len == 512


def test_a_setting_that_was_put_on_the_models_config_applies(tmp_path):
    assigned, updated = with_file(tmp_path, {"repetition_penalty": 2.0}, "config.json"), tiny.load()
    plain, expected = assigned.generate(IDS), assigned.generate(IDS, repetition_penalty=0.1)
    assert not torch.equal(plain, expected)
    assigned.config.repetition_penalty = 0.1
    updated.config.update({"repetition_penalty": 0.1})
    overridden = AutoModelForCausalLM.from_pretrained(tmp_path / "model", repetition_penalty=0.1)
    for model in (assigned, updated, overridden, tiny.load(config=assigned.config)):
        assert torch.equal(model.generate(IDS), expected)
        assert model.generate_batch(IDS)["req_0"].generated_tokens == expected[0, IDS.shape[1] :].tolist()
        assert torch.equal(model.generate(IDS, repetition_penalty=None), plain)
    assigned.config.guidance_scale = 2.0
    with pytest.raises(ValueError, match="guidance_scale"):
        assigned.generate(IDS)


@pytest.mark.parametrize(
    "options", [{"labels": IDS}, {"sequence_bias": [[[5], 9.0], [[5], -1.0]]}], ids=["labels", "bias"]
)
def test_labels_and_the_earlier_bias_of_a_sequence_are_ignored_as_by_transformers(options):
    ours, theirs = (model.generate(IDS, max_new_tokens=3, **options) for model in (tiny.load(), tiny.oracle("llama")))
    assert torch.equal(ours, theirs)
