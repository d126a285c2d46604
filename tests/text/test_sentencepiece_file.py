import io
import sys

import pytest
import transformers

from fa_models import AutoTokenizer

from .test_tokenizer import LLAMA, behaviour
from .vocabularies import CORPUS, byte_level, save

sentencepiece = pytest.importorskip("sentencepiece")
GEMMA = {"add_dummy_prefix": False, "bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3}
RENAMED = {3: {"content": "<|end|>", "special": True, "normalized": False}}


def train(**options):
    file = io.BytesIO()
    defaults = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        vocab_size=320,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **defaults | options,
    )
    return file.getvalue()


def folder_with(folder, content, **settings):
    (save(folder, byte_level(), **settings) / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("training", "settings"),
    [
        ({}, LLAMA | {"add_bos_token": True}),
        ({}, LLAMA | {"add_bos_token": True, "bos_token": None}),
        ({"user_defined_symbols": ["<new>"]}, LLAMA | {"legacy": True, "add_eos_token": True}),
        ({"control_symbols": ["<|end|>"], "user_defined_symbols": ["<new>"]}, LLAMA | {"model_type": "mistral"}),
        (
            {"control_symbols": ["<x>"]},
            LLAMA | {"model_type": "phi3", "legacy": False, "added_tokens_decoder": RENAMED},
        ),
        ({"remove_extra_whitespaces": True, "normalization_rule_name": "nfkc"}, LLAMA | {"model_type": "mistral"}),
        (GEMMA, {"tokenizer_class": "GemmaTokenizer", "model_type": "gemma2", "add_bos_token": True}),
    ],
)
def test_ids_and_text_are_transformers_also_after_saving(tmp_path, training, settings):
    folder = folder_with(tmp_path, train(**training), **settings)
    ours, expected = (
        AutoTokenizer.from_pretrained(folder),
        behaviour(transformers.AutoTokenizer.from_pretrained(folder)),
    )
    assert behaviour(ours) == expected
    ours.save_pretrained(folder)
    assert behaviour(AutoTokenizer.from_pretrained(folder)) == expected


def test_ids_are_sentencepieces_own(tmp_path):
    content = train()
    ours = AutoTokenizer.from_pretrained(folder_with(tmp_path, content, model_type="mistral"))
    theirs, texts = sentencepiece.SentencePieceProcessor(model_proto=content), [*CORPUS, " a 🦙   there "]
    assert ours(texts).input_ids == theirs.encode(texts)


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n", b"version https://git-lfs"])
def test_another_kind_of_file_is_named(tmp_path, content):
    with pytest.raises(ValueError, match="not a SentencePiece BPE model"):
        AutoTokenizer.from_pretrained(folder_with(tmp_path, content))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ImportError, match=r"\[sentencepiece\]"):
        AutoTokenizer.from_pretrained(folder_with(tmp_path, b""))
