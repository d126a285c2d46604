"""LongRoPE and dynamic rope under `forward`: two tables are never mixed."""

import pytest
import torch

from fa_models import AutoModelForCausalLM
from tests import runners, tiny
from tests.tiny import feed

on_cpu = runners.only(runners.CPU)
one_backend = runners.only(runners.CPU[:1])


def test_longrope_raises_at_the_crossing_and_keeps_the_cache(runner):
    model, tokens = runner.load("phi3", **tiny.LONGROPE), tiny.tokens(20)
    short, long = (tiny.reference("phi3", tokens[:n], **tiny.LONGROPE) for n in (tiny.THRESHOLD, 20))
    cache = runner.cache(model)
    runner.assert_close(feed(model, cache, tokens[:14]), short[:14])
    with pytest.raises(ValueError, match="threshold of 16"):
        feed(model, cache, tokens[14:17])
    runner.assert_close(feed(model, cache, tokens[14:16]), short[14:])
    with pytest.raises(ValueError, match="rope_table"):
        feed(model, cache, tokens[16:17])

    cache.reset()
    runner.assert_close(torch.cat([feed(model, cache, tokens[:17]), feed(model, cache, tokens[17:])]), long)
    cache.crop(10)
    with pytest.raises(ValueError, match="threshold of 16"):  # crossing back
        feed(model, cache, tokens[10:11])


@on_cpu
def test_longrope_rows_keep_their_own_tables_through_a_reorder(runner):
    model, rows = runner.load("phi3", **tiny.LONGROPE), [tiny.tokens(5), tiny.tokens(18, seed=1)]
    cache = runner.cache(model, batch=2)
    model(*tiny.pad(rows, "left"), past_key_values=cache)
    cache.reorder_cache([1, 0])
    logits = model(torch.tensor([[7], [7]]), past_key_values=cache).logits[:, 0]
    runner.assert_close(logits, torch.stack([tiny.reference("phi3", [*r, 7], **tiny.LONGROPE)[-1] for r in rows[::-1]]))


@pytest.mark.parametrize("table", ["short", "long"])
@one_backend
def test_a_pinned_table_serves_both_sides_of_the_threshold(runner, table):
    rope, tokens = tiny.LONGROPE["rope_scaling"], tiny.tokens(20)
    both = {**rope, "short_factor": rope[f"{table}_factor"], "long_factor": rope[f"{table}_factor"]}
    expected = tiny.reference("phi3", tokens, **{**tiny.LONGROPE, "rope_scaling": both})
    for at_load, at_call in (({"rope_table": table}, {}), ({}, {"rope_table": table})):
        model = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("phi3", **tiny.LONGROPE), **at_load)
        cache = runner.cache(model)
        runner.assert_close(torch.cat([feed(model, cache, [token], **at_call) for token in tokens]), expected)


@one_backend
def test_dynamic_rope_ends_at_max_position_embeddings(runner):
    model = runner.load("llama", max_position_embeddings=8, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    cache = runner.cache(model)
    feed(model, cache, tiny.tokens(8))
    with pytest.raises(ValueError, match=r"max_position_embeddings \(8"):
        feed(model, cache, [1])
