"""Turns SentencePiece's tokenizer.model into what tokenizer.json would hold, for a checkpoint that has none."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ..files.gguf_config import CONTROL, USER_DEFINED  # GGUF took its kinds of token from SentencePiece
from .gguf_tokenizer import SPACE, merges_by_score


def read_sentencepiece(path: Path, settings: dict[str, Any], adds_all: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The tokenizer as JSON, and the special tokens that the file names.

    With `adds_all`, its user-defined pieces are added tokens, as in transformers' Llama and Gemma classes.
    """
    file = _parse(path)
    training, kinds = file.trainer_spec, [piece.type for piece in file.pieces]
    tokens = [piece.piece for piece in file.pieces]
    for index, token in settings["added_tokens_decoder"].items():  # a fine-tune may give a spare token a new name
        if int(index) < len(tokens) and token["content"] not in tokens:
            tokens[int(index)] = token["content"]
    whole = [token for token, kind in zip(tokens, kinds, strict=True) if kind == USER_DEFINED and not adds_all]
    model = models.BPE(
        {token: index for index, token in enumerate(tokens)},
        merges_by_score(tokens, kinds, [piece.score for piece in file.pieces]),
        unk_token=tokens[training.unk_id],
        fuse_unk=True,
        byte_fallback=training.byte_fallback,
        ignore_merges=bool(whole),
    )
    backend = Tokenizer(model)
    _handle_spaces(backend, file.normalizer_spec, settings.get("legacy", True), whole)
    backend.add_tokens(
        [
            AddedToken(token, special=kind == CONTROL, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind == CONTROL or (kind == USER_DEFINED and adds_all)
        ]
    )
    ids = {f"{role}_token": getattr(training, f"{role}_id") for role in ("bos", "eos", "unk")}
    return json.loads(backend.to_str()), {role: tokens[index] for role, index in ids.items() if index >= 0}


def _parse(path: Path) -> Any:
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError as error:
        raise ImportError(
            f"{path} has no tokenizer.json beside it, so reading it needs the sentencepiece extra. "
            "In this library's folder, run: pip install '.[sentencepiece]'"
        ) from error
    content = path.read_bytes()
    try:
        file = sentencepiece_model_pb2.ModelProto.FromString(content)
    except Exception:  # protobuf's DecodeError
        file = None
    if file is None or not file.pieces or file.trainer_spec.model_type != file.trainer_spec.BPE:
        raise ValueError(
            f"{path} is not a SentencePiece BPE model. If it is whole, convert it once: "
            "load it with transformers' AutoTokenizer and call save_pretrained."
        )
    return file


def _handle_spaces(backend: Tokenizer, rules: Any, legacy: bool, whole: list[str]) -> None:
    """`legacy` puts a ▁ after each special token too. The pieces in `whole` are never merged with their neighbours."""
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    cuts: list[Any] = []
    to_text = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:
        if legacy:  # even before a space, where Metaspace would add none
            steps.append(normalizers.Replace(Regex(rf"\A[ {SPACE}]"), "  "))
        cuts.append(pre_tokenizers.Metaspace(SPACE, prepend_scheme="always" if legacy else "first", split=False))
        to_text.append(decoders.Strip(" ", left=1))
    if whole:
        longest_first = sorted(whole, key=len, reverse=True)
        cuts.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    backend.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    backend.decoder = decoders.Sequence(to_text)
