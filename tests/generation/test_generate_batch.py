import pytest
import torch

from fa_models import GenerationConfig
from tests import tiny

PROMPTS = [tiny.tokens(length, seed=length) for length in (9, 2, 30, 5)]


def test_each_prompt_gets_transformers_tokens_in_the_order_of_the_inputs(model):
    settings = {"max_new_tokens": 12, "eos_token_id": list(range(9))}
    outputs = model.generate_batch(PROMPTS, GenerationConfig(**settings), max_sequences=2)
    assert list(outputs) == ["req_0", "req_1", "req_2", "req_3"]
    for prompt, output in zip(PROMPTS, outputs.values(), strict=True):
        expected = tiny.oracle("llama").generate(torch.tensor([prompt]), **settings)[0].tolist()
        assert output.prompt_ids + output.generated_tokens == expected and output.error is None
    assert {output.finish_reason for output in outputs.values()} == {"stop", "length"}
    assert model.generate_batch([]) == {}


def test_a_seed_repeats_and_gives_each_answer_a_sample_of_its_own(model):
    def sample(**options):
        outputs = model.generate_batch(PROMPTS[:2], do_sample=True, seed=3, num_return_sequences=2, **options)
        return [(tuple(output.prompt_ids), tuple(output.generated_tokens)) for output in outputs.values()]

    assert sample() == sample(max_sequences=1) and len(set(sample())) == 4
    assert [list(prompt) for prompt, _ in sample()] == [PROMPTS[0]] * 2 + [PROMPTS[1]] * 2


def test_a_bad_prompt_is_refused_before_any_work(model, count_fed):
    fed = count_fed(model)
    with pytest.raises(ValueError, match="token id 999"):
        model.generate_batch([*PROMPTS, [999]])
    assert fed == []
