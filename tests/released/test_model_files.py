"""People fork model files. Those of release 0.1.0, with only their imports made absolute, still give right answers."""

import importlib

import pytest
import torch

from fa_models import StaticCache
from tests import runners, tiny

ROWS = [tiny.tokens(9), tiny.tokens(3, seed=1)]
pytestmark = runners.only(runners.CPU)


def load(runner, family, **overrides):
    module = importlib.import_module(f"tests.released.model_files.{family}")
    model_class = getattr(module, type(tiny.oracle(family)).__name__)
    return model_class.from_pretrained(tiny.checkpoint(family, **overrides), attn_implementation=runner.implementation)


def test_forward(runner, family):
    ids = torch.tensor(ROWS[:1])
    ours, theirs = (model(ids, output_hidden_states=True) for model in (load(runner, family), tiny.oracle(family)))
    runner.assert_close(ours.logits, theirs.logits)
    runner.assert_close(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))


def test_a_padded_batch_continues_a_cache(runner, family):
    model, (ids, mask) = load(runner, family), tiny.pad(ROWS, "left")
    cache = StaticCache(model.config, max_cache_len=16)
    model(ids[:, :-1], mask[:, :-1], past_key_values=cache)
    logits = model(ids[:, -1:], past_key_values=cache).logits[:, 0]
    runner.assert_close(logits, torch.stack([tiny.reference(family, row)[-1] for row in ROWS]))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in tiny.FAMILIES), ("phi3", tiny.LONGROPE)],
    ids=[*tiny.FAMILIES, "longrope"],
)
def test_generate(runner, family, overrides):
    ids, mask = tiny.pad(ROWS, "left")
    generated = load(runner, family, **overrides).generate(ids, attention_mask=mask, max_new_tokens=10)
    for row, new in zip(ROWS, generated[:, -10:].tolist(), strict=True):
        assert new == [tiny.reference(family, row + new[:i], **overrides)[-1].argmax() for i in range(10)]
