"""The flags that choose a model: GGUF files, another tokenizer, a window, and quantising."""

import io
import json

import pytest
import transformers

from fa_models.modeling_common.checkpoint import weights
from fa_models.modeling_common.weights import is_quantized
from fa_models.scripts import options
from fa_models.scripts.main import build_parser
from tests.text.vocabularies import byte_level

from .messages import user

SHORT = ("--max-new-tokens", 6)


@pytest.fixture
def convert(checkpoint, tmp_path):
    from tests.gguf_files import vocabulary, write

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    return lambda kind="F32", **keys: write(tmp_path / "model.gguf", model, kind, vocabulary(byte_level(), **keys))


def test_the_commands_need_only_a_gguf_file(command, convert, expected, tmp_path, monkeypatch):
    path, answer = convert(), expected([user("hello")])
    assert command("generate", path, "hello", *SHORT)[:2] == (0, answer + "\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n"))
    assert answer in command("chat", path, *SHORT)[1]
    (tmp_path / "in.jsonl").write_text('{"prompt": "hello"}\n')
    assert command("generate", path, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out", *SHORT)[0] == 0
    assert answer in json.loads((tmp_path / "out").read_text()).values()


def test_another_tokenizer_stands_in_for_an_unknown_one(command, convert, checkpoint, expected):
    path = convert(pre="viking")
    status, _, error = command("generate", path, "hello")
    assert status == 1
    assert "'viking'" in error and "--tokenizer" in error
    assert command("generate", path, "hello", "--tokenizer", checkpoint, *SHORT)[1] == expected([user("hello")]) + "\n"


def test_the_window_and_quantize_reach_the_model(convert):
    flags = ["--sliding-window", "7", "--quantize", "q8_0", "--device", "cpu"]
    model = options.load_model(build_parser().parse_args(["chat", str(convert()), *flags]))
    assert model.config.layer_windows == [7, 7]
    assert is_quantized(model)


def test_export_refuses_a_quantised_file_before_it_loads_it(command, convert, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "read_weights", lambda *_: pytest.fail("the weights were loaded"))
    flags = ("--format", "pt2", "--max-cache-len", 8, "--output", tmp_path / "model.pt2")
    status, _, error = command("export", convert("Q8_0"), *flags)
    assert status == 1
    assert "quantised model can't be exported" in error
