"""peft, torchao, transformers' helpers, and Python's copy and pickle, each the real package."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from fa_models import AutoModelForCausalLM, StaticCache
from tests import tiny
from tests.text import vocabularies

IDS = torch.tensor([tiny.tokens(12)])
WITH_LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def load(family="llama"):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family))


def load_in_transformers(family="llama"):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family), attn_implementation="eager")


def assert_generates_as(model, reference):
    out = model.generate(input_ids=IDS, cache_implementation="static", **WITH_LOGITS)
    expected = reference(input_ids=out.sequences[:, :-1]).logits[0, -6:]
    torch.testing.assert_close(torch.cat(out.logits), expected, atol=1e-4, rtol=0)


def test_a_lora_trains_and_generate_uses_it_merged_or_not(family, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", exclude_modules=["lm_head"])
    model = peft.get_peft_model(load(family), config)
    optimizer, losses = torch.optim.Adam(model.train().parameters(), lr=0.01), []
    for _ in range(6):
        losses.append(model(input_ids=IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]

    model.eval().save_pretrained(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load_in_transformers(family), tmp_path / "adapter")
    assert_generates_as(model, theirs)
    assert_generates_as(peft.PeftModel.from_pretrained(load(family), tmp_path / "adapter"), theirs)
    with model.disable_adapter():
        assert_generates_as(model, tiny.oracle(family))
    with pytest.raises(ValueError, match="Merge adapters first"):
        model.get_base_model().save_pretrained(tmp_path / "merged")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_generates_as(model.get_base_model(), theirs)
    assert_generates_as(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), theirs)


def test_a_lora_on_gemmas_scaled_embeddings(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["embed_tokens"], init_lora_weights=False)
    theirs = peft.get_peft_model(load_in_transformers("gemma2"), config)
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_generates_as(peft.PeftModel.from_pretrained(load("gemma2"), tmp_path), theirs)


def test_prompt_tuning_trains_and_is_refused_by_generate():
    model = peft.get_peft_model(load(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert model.prompt_encoder["default"].embedding.weight.grad.any()
    with pytest.raises(ValueError, match="prompt tuning"):
        model.generate(input_ids=IDS, max_new_tokens=2)


def test_prefix_tuning_is_refused():
    model = peft.get_peft_model(load(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(TypeError, match="from fa_models, not a transformers"):
        model(input_ids=IDS)
    with pytest.raises(ValueError, match="prefix tuning"):
        model.generate(input_ids=IDS, max_new_tokens=2)


def test_torchao_int8_weights_with_the_static_cache(family, tmp_path):
    model, theirs = load(family), load_in_transformers(family)
    for quantised in (model, theirs):
        quantize_(quantised, Int8WeightOnlyConfig())
    assert (theirs(IDS).logits - tiny.oracle(family)(IDS).logits).abs().max() > 0.01
    assert_generates_as(model, theirs)
    assert_generates_as(model.to("cpu"), theirs)
    with pytest.raises(ValueError, match="quantised"):
        model.save_pretrained(tmp_path)


def test_transformers_tokenizer_streamer_processors_and_criteria(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabularies.save(tmp_path, vocabularies.byte_level()))
    folder = tiny.checkpoint("llama", vocab_size=len(tokenizer))
    inputs, results = tokenizer("a b", return_tensors="pt"), []
    for library in (AutoModelForCausalLM, transformers.AutoModelForCausalLM):
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=5)
        ids = library.from_pretrained(folder).generate(
            **inputs,
            max_new_tokens=20,
            tokenizer=tokenizer,
            stop_strings=["never written"],
            streamer=streamer,
            logits_processor=transformers.LogitsProcessorList(
                [transformers.SequenceBiasLogitsProcessor([[[70], 4.0]])]
            ),
            stopping_criteria=transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(12)]),
        )
        results.append((ids[0].tolist(), "".join(streamer)))
    assert results[0] == results[1]
    assert len(results[0][0]) == 12
    assert 70 in results[0][0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_is_copied_and_pickled_after_it_has_generated(family, clone):
    model = load(family)
    model.generate(IDS, past_key_values=StaticCache(model.config), max_new_tokens=4)
    twin = clone(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert_generates_as(twin, tiny.oracle(family))
    assert (twin.lm_head.weight is twin.model.embed_tokens.weight) == twin.config.tie_word_embeddings
