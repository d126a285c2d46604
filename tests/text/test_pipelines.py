"""Scripts written for transformers, run on SmolLM2 with each library in turn."""

from threading import Thread

import pytest
import torch
import transformers

import fa_models
from tests.smollm import NAME

pytestmark = pytest.mark.smollm
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
UNFINISHED = [*CHAT, {"role": "assistant", "content": "Well,"}]


@pytest.fixture(scope="module")
def pipelines():
    return [
        library.pipeline("text-generation", model=NAME, dtype=torch.float32, device="cpu")
        for library in (fa_models, transformers)
    ]


def test_the_model_card_script(pipelines):
    def script(model, tokenizer):
        inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        return tokenizer.decode(model.generate(**inputs.to(model.device), max_new_tokens=20)[0])

    ours, theirs = (script(generator.model, generator.tokenizer) for generator in pipelines)
    assert ours == theirs and "Paris" in ours


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (CHAT, {}),
        (UNFINISHED, {}),
        ("Once upon a time", {"stop_sequence": ","}),
        ("Once upon a time", {"return_tensors": True}),
        (["Hi", "Once upon a time"], {"batch_size": 2}),
        ([CHAT, UNFINISHED], {"return_full_text": False}),
        ("One, two,", {"do_sample": True, "top_k": 1, "num_return_sequences": 2}),
    ],
)
def test_the_pipeline_form(pipelines, prompt, options):
    ours, theirs = (generator(prompt, **{"do_sample": False, "max_new_tokens": 4} | options) for generator in pipelines)
    assert ours == theirs


@pytest.mark.parametrize(
    ("checkpoint", "call", "settings"),
    [
        ({}, {}, {"do_sample": True, "temperature": 0.7, "max_new_tokens": 256}),
        ({}, {"do_sample": False, "max_length": 30}, {"do_sample": False, "max_length": 30}),
        ({"temperature": 0.6, "max_new_tokens": 9}, {}, {"do_sample": True}),
        ({"do_sample": False}, {}, {"max_new_tokens": 256}),
    ],
)
def test_pipeline_defaults_give_way_to_the_caller_and_the_checkpoint(
    pipelines, monkeypatch, checkpoint, call, settings
):
    for library, generator in zip((fa_models, transformers), pipelines, strict=True):
        passed = {}

        def record(input_ids, passed=passed, **options):
            passed.update(options)
            return input_ids

        monkeypatch.setattr(generator.model, "generation_config", library.GenerationConfig(**checkpoint))
        monkeypatch.setattr(generator.model, "generate", record)
        generator("Hi", **call)
        names = ("do_sample", "temperature", "max_new_tokens", "max_length")
        assert {name: passed[name] for name in names if name in passed} == settings


def test_pipeline_refuses_by_name(pipelines):
    model = pipelines[0].model
    with pytest.raises(ValueError, match="summarization"):
        fa_models.pipeline("summarization", model)
    with pytest.raises(ValueError, match="dtype"):
        fa_models.pipeline("text-generation", model, dtype="bfloat16")
    with pytest.raises((TypeError, ValueError), match="handle_long_generation"):
        pipelines[0]("Hi", handle_long_generation="hole")


def test_a_reader_gets_the_text_or_the_error_of_the_generating_thread(pipelines):
    generator = pipelines[0]

    def stream(**options):
        streamer = fa_models.TextIteratorStreamer(generator.tokenizer, True, timeout=60, skip_special_tokens=True)
        inputs = generator.tokenizer("Once upon a time", return_tensors="pt")

        def generate():
            try:
                generator.model.generate(**inputs, streamer=streamer, max_new_tokens=4, **options)
            except ValueError:
                return  # the reader reports it

        Thread(target=generate).start()
        return "".join(streamer)

    [whole] = generator("Once upon a time", do_sample=False, max_new_tokens=4, return_full_text=False)
    assert stream() == whole["generated_text"]
    with pytest.raises(ValueError, match="top_p"):
        stream(do_sample=True, top_p=7)
