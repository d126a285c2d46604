import asyncio
import queue
import random

import pytest
import torch
import transformers

from fa_models.modeling_common.text.streamers import AsyncTextIteratorStreamer, TextIteratorStreamer, TextStreamer
from fa_models.modeling_common.text.tokenizer import AutoTokenizer

from .vocabularies import byte_level, gemma, save, sentencepiece

TEXT = "a b 🦙 日本 the  cat"


@pytest.fixture(scope="module", params=[byte_level, sentencepiece, gemma])
def tokenizer(request, tmp_path_factory):
    return AutoTokenizer.from_pretrained(save(tmp_path_factory.mktemp("tokenizer"), request.param()))


def feed(streamer, prompt, ids):
    streamer.put(torch.tensor([prompt]))
    for index in ids:
        streamer.put(torch.tensor([index]))


def pieces(tokenizer, ids, **options):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, **options)
    feed(streamer, [], ids)
    streamer.end()
    return list(streamer)


def test_pieces_are_whole_characters(tokenizer):
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    streamed = pieces(tokenizer, ids)
    assert "".join(streamed) == TEXT and len(streamed) >= 6


@pytest.mark.parametrize("skip", [False, True])
def test_pieces_join_to_the_one_shot_text_for_any_ids(tokenizer, skip):
    """Cut and spliced sequences stop mid-character, and put bad bytes and special tokens after good ones."""
    rng = random.Random(0)
    text_ids = tokenizer.encode(TEXT + "  ")
    for _ in range(400):
        ids = []
        for _ in range(rng.randint(0, 4)):
            start = rng.randrange(len(text_ids))
            ids += text_ids[start : start + rng.randint(1, 9)]
            ids += rng.choice([[], [tokenizer.eos_token_id], [rng.randrange(len(tokenizer) + 20)]])
        assert "".join(pieces(tokenizer, ids, skip_special_tokens=skip)) == tokenizer.decode(ids, skip)


def test_prints_what_transformers_prints_and_can_be_reused(tokenizer, capsys):
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer.name_or_path)
    ids = tokenizer.encode("hello world, the cat sat")
    printed = []
    for streamer in (transformers.TextStreamer(theirs), TextStreamer(tokenizer), TextStreamer(theirs)):
        for _ in range(2):
            feed(streamer, ids[:3], ids[3:])
            streamer.end()
        printed.append(capsys.readouterr().out)
    assert printed == [f"{tokenizer.decode(ids)}\n" * 2] * 3


def test_an_error_reaches_the_reader_after_the_text(tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=5)
    feed(streamer, [], tokenizer.encode("the cat", add_special_tokens=False))
    streamer.fail(MemoryError("no room"))
    text = ""
    with pytest.raises(MemoryError, match="no room"):
        for piece in streamer:
            text += piece
    assert text == "the cat"


def test_timeout_and_batches(tokenizer):
    streamer = TextIteratorStreamer(tokenizer, timeout=0.01)
    with pytest.raises(queue.Empty):
        next(streamer)
    with pytest.raises(ValueError, match="one row"):
        streamer.put(torch.ones(2, 3, dtype=torch.long))


def test_a_skipped_prompt_is_still_the_context(tokenizer):
    streamer, prompt = TextIteratorStreamer(tokenizer, skip_prompt=True), tokenizer.encode("the")
    feed(streamer, prompt, tokenizer.encode("the cat")[len(prompt) :])
    streamer.end()
    assert "".join(streamer) == " cat"


def test_an_event_loop_gets_the_text_the_error_and_the_timeout(tokenizer):
    async def read():
        streamer = AsyncTextIteratorStreamer(tokenizer, skip_prompt=True)
        await asyncio.to_thread(feed, streamer, [], tokenizer.encode(TEXT, add_special_tokens=False))
        await asyncio.to_thread(streamer.end)
        assert "".join([piece async for piece in streamer]) == TEXT
        streamer.fail(MemoryError("no room"))
        with pytest.raises(MemoryError, match="no room"):
            await anext(streamer)
        streamer.timeout = 0.01
        with pytest.raises(asyncio.TimeoutError):
            await anext(streamer)

    asyncio.run(read())
