"""The caches, driven by hand through `forward`."""

import copy
import itertools
import pickle
import random
import sys
import threading

import pytest
import torch

from fa_models import AutoModelForCausalLM, DynamicCache, StaticCache
from tests import runners, tiny

on_cpu = runners.only(runners.CPU)
one_backend = runners.only(runners.CPU[:1])


class Mirror:
    """A cache, and beside it the columns that each row should hold: a token id, or None for padding."""

    def __init__(self, runner, family, cache_class, seed):
        self.runner, self.family, self.random = runner, family, random.Random(seed)
        self.model, self.capacity = runner.load(family), 24 if cache_class is StaticCache else 1000
        self.cache = runner.cache(self.model, 3, self.capacity) if cache_class is StaticCache else DynamicCache()
        self.reset()

    @property
    def columns(self):
        return len(self.rows[0])

    def reset(self):
        self.cache.reset()
        self.rows = [[], [], []]
        self.feed(batch=3, may_rewind=False)

    def crop(self):
        length = self.random.randint(-4, self.columns + 1)
        self.cache.crop(length)
        self.rows = [row[:length] for row in self.rows]

    def reorder(self):
        order = self.random.choices(range(3), k=self.random.choice([2, 3, 3]))
        self.cache.reorder_cache(torch.tensor(order))
        self.rows[: len(order)] = [self.rows[row] for row in order]

    def feed(self, batch=None, may_rewind=True):
        pick, tensor = self.random.choice, self.runner.tensor
        batch, width, density = batch or pick([1, 2, 3, 3, 3]), pick([1, 1, 2, 3, 5, 9]), pick([1, 1, 0.7, 0.3])
        new = [
            [self.random.randrange(tiny.VOCAB) if self.random.random() < density else None for _ in range(width)]
            for _ in range(batch)
        ]
        start, inputs = self.columns, {"input_ids": tensor([[token or 0 for token in row] for row in new])}
        if may_rewind and pick([True, False, False]):
            start = max(0, start - pick([0, 1, 4]))
            inputs["cache_position"] = tensor(list(range(start, start + width)))
        after = [row[:start] + added for row, added in itertools.zip_longest(self.rows, new, fillvalue=[None] * width)]
        if masked := pick([new, after[:batch], *([None] if density == 1 else [])]):
            inputs["attention_mask"] = tensor([[token is not None for token in row] for row in masked])

        if start + width > self.capacity:
            with pytest.raises(ValueError, match=f"{start + width} columns.*max_cache_len is {self.capacity}"):
                self.model(**inputs, past_key_values=self.cache)
            return
        logits, self.rows = self.model(**inputs, past_key_values=self.cache).logits.cpu(), after
        assert logits.isfinite().all()
        actual, expected = [], []
        for row, added, row_logits in zip(after, new, logits, strict=False):
            if real := [column for column, token in enumerate(added) if token is not None]:
                actual.append(row_logits[real])
                expected.append(tiny.reference(self.family, [t for t in row if t is not None])[-len(real) :])
        if actual:
            self.runner.assert_close(torch.cat(actual), torch.cat(expected))


def drive(mirror, steps):
    for action in mirror.random.choices(
        [mirror.feed, mirror.crop, mirror.reorder, mirror.reset], [12, 3, 4, 1], k=steps
    ):
        action()
        assert mirror.cache.get_seq_length() == mirror.columns


def addresses(cache):
    return [buffer.data_ptr() for buffer in cache.buffers()]


def test_any_sequence_of_feed_crop_reorder_and_reset(runner, family):
    mirror = Mirror(runner, family, StaticCache, seed=f"{runner.name} {family}")
    before = addresses(mirror.cache)
    drive(mirror, 50)
    assert addresses(mirror.cache) == before


def test_any_sequence_on_a_growing_cache(runner, monkeypatch):
    monkeypatch.setattr(DynamicCache, "FIRST_SIZE", 2)
    mirror = Mirror(runner, "mistral", DynamicCache, seed=runner.name)
    drive(mirror, 40)
    assert mirror.cache.max_cache_len > 9


def feed(model, cache, tokens, **options):
    return model(torch.tensor([tokens], device=model.device), past_key_values=cache, **options).logits[0]


# ---- LongRoPE ----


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


# ---- Allocation, copies, threads and interruptions ----


@one_backend
def test_it_is_allocated_at_once_or_at_the_first_write(runner):
    model = runner.load("llama")
    ready, lazy = runner.cache(model, batch=2), StaticCache(model.config, max_cache_len=32)
    assert ready.layers[1].keys.shape == (2, 2, 32, 16)
    assert not list(lazy.buffers())
    model(torch.ones(2, 3, dtype=torch.long), past_key_values=lazy)
    assert [buffer.shape for buffer in lazy.buffers()] == [buffer.shape for buffer in ready.buffers()]
    assert not ready.state_dict()


@pytest.mark.parametrize(
    "remake",
    [lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), lambda c: c.double().float()],
    ids=["written", "copied", "unpickled", "converted"],
)
@one_backend
def test_a_cache_from_inference_mode_works_outside_it(runner, remake):
    model, tokens = runner.load("llama"), tiny.tokens(8)
    with torch.inference_mode():
        cache = StaticCache(model.config, max_cache_len=8)
        feed(model, cache, tokens[:5])
        cache = remake(cache)
    runner.assert_close(feed(model, cache, tokens[5:]), tiny.reference("llama", tokens)[5:])
    cache.reset()


@one_backend
def test_another_threads_generate_keeps_the_cache_to_itself(runner):
    model, ids = runner.load("llama"), torch.tensor([tiny.tokens(5)])
    cache, refusals = runner.cache(model), []
    attempts = [
        lambda: model.generate(ids, past_key_values=cache, max_new_tokens=2),
        lambda: model(ids, past_key_values=cache),
        lambda: cache.crop(1),
        lambda: cache.reorder_cache([0]),
        cache.reset,
    ]

    def attempt_each():
        for attempt in attempts:
            try:
                attempt()
            except RuntimeError as error:
                refusals.append("Another thread" in str(error))

    def in_another_thread(input_ids=None, scores=None):
        thread = threading.Thread(target=attempt_each)
        thread.start()
        thread.join()
        return scores

    out = model.generate(ids, past_key_values=cache, max_new_tokens=3, logits_processor=[in_another_thread])
    assert torch.equal(out, model.generate(ids, max_new_tokens=3))
    in_another_thread()  # now it is free
    assert refusals == [True] * 3 * len(attempts)


def interrupted(action, line):
    """Presses Ctrl-C before the action's `line`-th line in the cache's files. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").endswith((".cache", ".cache_buffers", ".chunk", ".attention")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("action", ["feed", "grow", "crop", "reorder", "reset"])
@one_backend
def test_after_ctrl_c_anywhere_the_cache_is_right_or_asks_for_a_reset(runner, action, monkeypatch):
    monkeypatch.setattr(DynamicCache, "FIRST_SIZE", 8)
    model, rows = runner.load("llama"), torch.tensor([tiny.tokens(12), tiny.tokens(12, seed=1)])
    expected, outcomes = tiny.oracle("llama")(rows).logits, set()
    actions = {
        "feed": lambda: model(rows[:, 5:7], past_key_values=cache),
        "grow": lambda: cache.reserve(9),
        "crop": lambda: cache.crop(3),
        "reorder": lambda: cache.reorder_cache([1, 0]),
        "reset": lambda: cache.reset(),
    }
    filled = model(rows[:, :5], use_cache=True).past_key_values
    for line in itertools.count():
        cache = copy.deepcopy(filled)
        if not interrupted(actions[action], line):
            break
        try:
            cache.check_usable()
            outcomes.add("right")
        except RuntimeError as error:
            assert "needs a reset()" in str(error)
            outcomes.add("reset")
            cache.reset()
        cache.crop(6)
        start = cache.get_seq_length()
        order = [1, 0] if start and cache.tokens[0, 0] == rows[1, 0] else [0, 1]
        runner.assert_close(model(rows[order, start:], past_key_values=cache).logits, expected[order, start:])
    assert outcomes == {"right", "reset"}
    assert torch.is_grad_enabled()
