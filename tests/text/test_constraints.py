import json

import pytest
import torch

from fa_models import AutoModelForCausalLM, AutoTokenizer, Engine, JsonSchemaLogitsProcessor, LlamaConfig
from tests.text import vocabularies

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 3},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
        "age": {"type": "integer", "minimum": 7, "maximum": 120},
    },
    "required": ["name", "pets", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "chèvre", None]}},
}
SAMPLED = {"do_sample": True, "top_k": 0, "seed": 0}


def make(folder, backend):
    """The model has more rows than the tokenizer has tokens, as many real ones do."""
    tokenizer = AutoTokenizer.from_pretrained(vocabularies.save(folder, backend), pad_token="<s>", padding_side="left")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer) + 50, initializer_range=0.3, **sizes, **ids)
    return AutoModelForCausalLM.from_config(config, dtype="float32"), tokenizer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return make(tmp_path_factory.mktemp("tokenizer"), vocabularies.byte_level())


def check(tokenizer, answer):
    jsonschema.validate(json.loads(tokenizer.decode(answer[: answer.index(tokenizer.eos_token_id)])), SCHEMA)


@pytest.mark.parametrize("backend", [vocabularies.byte_level, vocabularies.sentencepiece])
@pytest.mark.parametrize("options", [{}, SAMPLED | {"num_return_sequences": 3}, {"num_beams": 3}])
def test_every_row_of_generate_follows_the_schema_and_ends(tmp_path, backend, options):
    model, tokenizer = make(tmp_path, backend())
    processor = JsonSchemaLogitsProcessor(SCHEMA, tokenizer)
    for prompts in (["the cat", '{"name": "a", "pets": ["cat"'], ["hello"]):  # one processor serves many calls
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        output = model.generate(**inputs, logits_processor=[processor], max_new_tokens=100, **options)
        for answer in output[:, inputs.input_ids.shape[1] :].tolist():
            check(tokenizer, answer)


def test_requests_that_share_a_processor_get_what_they_get_with_their_own(pair):
    model, tokenizer = pair
    shared, engine = JsonSchemaLogitsProcessor(SCHEMA, tokenizer), Engine(model, 3, 256)

    def add(prompt, seed, processor):
        options = SAMPLED | {"seed": seed, "prompt_lookup_num_tokens": seed % 3}
        return engine.add(prompt, logits_processor=[processor], max_new_tokens=100, **options)

    cat = tokenizer.encode("the cat")
    prompts = [cat, cat, cat + tokenizer.encode("a", False), cat, cat[:2]]
    together = [add(prompt, seed, shared) for seed, prompt in enumerate(prompts)]
    alone = [add(prompt, seed, JsonSchemaLogitsProcessor(SCHEMA, tokenizer)) for seed, prompt in enumerate(prompts)]
    while engine.is_busy:
        engine.step()
    assert [request.generated_tokens for request in together] == [request.generated_tokens for request in alone]
    next_turn = add(cat + together[0].generated_tokens, 0, shared)
    while engine.is_busy:
        engine.step()
    for request in (*together, next_turn):
        check(tokenizer, request.generated_tokens)


def test_only_the_given_ids_end_an_answer_and_allowed_scores_stay_as_they_are(pair):
    tokenizer = pair[1]
    ends, scores = [tokenizer.bos_token_id, tokenizer.eos_token_id], torch.randn(1, len(tokenizer))
    processor, seven = JsonSchemaLogitsProcessor({"const": 7}, tokenizer, ends), tokenizer.convert_tokens_to_ids("7")
    for row, allowed in (([5], [seven]), ([5, seven], ends)):
        result = processor(torch.tensor([row]), scores)[0]
        assert result.isfinite().nonzero().flatten().tolist() == allowed
        assert torch.equal(result[allowed], scores[0, allowed])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "can't be enforced"),
        ("{}", "must be a dict"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(pair, schema, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        JsonSchemaLogitsProcessor(schema, pair[1])
