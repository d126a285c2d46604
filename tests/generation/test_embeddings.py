"""A prompt may come as embeddings."""

import pytest
import torch

from fa_models import DynamicCache
from tests import runners, tiny
from tests.doubles import cuda_graph as graph_double
from tests.step import watching

ROWS = [tiny.tokens(length, seed=length) for length in (6, 3, 13)]
IDS, MASK = tiny.pad(ROWS, "left")
EMBEDDINGS = torch.randn(3, 13, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:Passing `")
@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": list(range(5, 15)), "pad_token_id": 0},
        {"input_ids": IDS, "repetition_penalty": 0.3},
        {"no_repeat_ngram_size": 1, "begin_suppress_tokens": list(range(100))},
        {"repetition_penalty": 0.3, "attention_mask": None},  # with padding, transformers would skip new tokens
        {"max_new_tokens": None, "max_length": 20, "min_length": 17, "eos_token_id": list(range(100))},
        {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": list(range(5, 15))},
        {"prefix_allowed_tokens_fn": lambda prompt, ids: [prompt + len(ids)]},
    ],
)
@pytest.mark.parametrize("is_hooked", [False, True])
def test_tokens_are_transformers(model, settings, is_hooked):
    if is_hooked:
        model.model.norm.register_forward_hook(lambda *_: None)
    call = {"inputs_embeds": EMBEDDINGS, "attention_mask": MASK, "max_new_tokens": 8, **settings}
    assert model.generate(**call, prefill_chunk_size=5).tolist() == tiny.oracle("llama").generate(**call).tolist()


@pytest.mark.parametrize(("family", "options"), [("mistral", {}), ("gemma2", {}), ("phi3", tiny.LONGROPE)])
def test_the_embeddings_of_ids_give_what_the_ids_give(family, options):
    model, (ids, mask) = runners.CPU[0].load(family, **options), tiny.pad(ROWS, "holes")
    call = {"attention_mask": mask, "max_new_tokens": 12, "prefill_chunk_size": 4}
    from_embeddings = model.generate(inputs_embeds=model.get_input_embeddings()(ids), **call)
    assert torch.equal(from_embeddings, model.generate(ids, **call)[:, ids.shape[1] :])


def test_decoding_is_replayed_and_may_run_ahead(model):
    with watching.tape_replays() as replays:
        expected = model.generate(inputs_embeds=EMBEDDINGS, max_new_tokens=12)
    assert replays.called
    with graph_double.installed():
        assert torch.equal(runners.CPU[1].load("llama").generate(inputs_embeds=EMBEDDINGS, max_new_tokens=12), expected)


def test_a_cache_never_takes_one_prompts_embeddings_for_anothers_and_can_be_continued(model):
    cache, call = DynamicCache(), {"inputs_embeds": EMBEDDINGS[1:2], "prompt_lookup_num_tokens": 2}
    model.generate(inputs_embeds=EMBEDDINGS[:1], past_key_values=cache)
    tokens = model.generate(**call, max_new_tokens=6, past_key_values=cache)
    expected = model.generate(**call, max_new_tokens=7, return_dict_in_generate=True, output_logits=True)
    assert torch.equal(tokens, expected.sequences[:, :6])
    runners.CPU[0].assert_close(model(tokens[:, -1:], past_key_values=cache).logits[:, 0], expected.logits[-1])


def test_stop_strings_read_only_the_new_tokens(model):
    tokenizer = type("Tokenizer", (), {"decode": lambda ids: "".join(map(chr, ids))})
    tokens = model.generate(inputs_embeds=EMBEDDINGS[:1])
    stop = tokenizer.decode(tokens[0, :3].tolist())
    assert torch.equal(
        model.generate(inputs_embeds=EMBEDDINGS[:1], stop_strings=stop, tokenizer=tokenizer), tokens[:, :3]
    )
