"""Logits processors that keep an answer inside a JSON schema or a grammar. llguidance finds the allowed tokens."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from ..support.extras import require_extra
from .tokenizer import AutoTokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# JSON is laid out as json.dumps does it. With free whitespace, a small model may write nothing else.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
REMEMBERED_ROWS, REMEMBERED_MATCHERS = 2**16, 2**7


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a rule in llguidance's Lark syntax."""
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"A JSON schema must be a dict, not a {type(schema).__name__}. "
            "For a pydantic model, pass its model_json_schema()."
        )
    return "%json " + json.dumps({**schema, "x-guidance": JSON_LAYOUT})


class Vocabulary:
    """A tokenizer as llguidance needs it. It takes about a second to make, and serves any number of grammars."""

    def __init__(self, tokenizer: AutoTokenizer, eos_token_id: int | Sequence[int] | None = None) -> None:
        require_extra("llguidance", "serve", "A JSON schema")
        from llguidance import LLTokenizer

        eos = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
        self.eos = [eos] if isinstance(eos, int) else list(dict.fromkeys(eos or ()))
        if not self.eos:
            raise ValueError("The tokenizer has no eos_token, so nothing could end the answer. Pass eos_token_id.")
        self._tokens = LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=self.eos)

    def bytes_of(self, token: int) -> bytes:
        """Empty for the rows that pad a model's embedding past its tokenizer."""
        return self._tokens.decode_bytes([token]) if token < self._tokens.vocab_size else b""

    def compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _allowed_by(matcher)
        return matcher


class GrammarProcessor:
    """Rules out the tokens that would leave a grammar, which is in Lark's syntax.

    A processor is not told where a prompt ends, and rows come in any order: from beams, or from several requests. So a
    row goes on with an answer if it is an earlier row with one more token that was allowed. Any other row is a prompt.
    """

    def __init__(self, grammar: str, vocabulary: Vocabulary) -> None:
        self._start, self._eos = vocabulary.compile(grammar), vocabulary.eos
        self._prompt_lengths: dict[int, int] = {}  # by the hash of a row
        self._matchers: dict[tuple[int, ...], LLMatcher] = {}  # by the answer that each has consumed

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = numpy.zeros(scores.shape, dtype=bool)
        for target, row in zip(allowed, input_ids.tolist(), strict=True):
            known = _allowed_by(self._follow(tuple(row)))[: len(target)]
            target[: len(known)] = known
        return torch.where(torch.from_numpy(allowed).to(scores.device), scores, -torch.inf)

    def _follow(self, row: tuple[int, ...]) -> "LLMatcher":
        length = self._prompt_lengths.get(hash(row[:-1]), len(row))
        answer = row[length:]
        if answer and answer[-1] not in self._eos:
            matcher = self._matchers.pop(answer[:-1], None) or self._matcher_after(answer[:-1])
            if matcher.try_consume_tokens([answer[-1]]) or matcher.is_error():
                _remember(self._prompt_lengths, hash(row), length, REMEMBERED_ROWS)
                _remember(self._matchers, answer, matcher, REMEMBERED_MATCHERS)
                return matcher
        _remember(self._prompt_lengths, hash(row), len(row), REMEMBERED_ROWS)
        return self._start

    def _matcher_after(self, answer: tuple[int, ...]) -> "LLMatcher":
        matcher = self._start.deep_copy()
        matcher.consume_tokens(list(answer))
        return matcher


class JsonSchemaLogitsProcessor(GrammarProcessor):
    """Makes each answer JSON that follows `schema`, and then ends it. docs/serve.md describes it."""

    def __init__(
        self, schema: Mapping[str, Any], tokenizer: AutoTokenizer, eos_token_id: int | Sequence[int] | None = None
    ) -> None:
        super().__init__(f"start: {json_rule(schema)}", Vocabulary(tokenizer, eos_token_id))


def _allowed_by(matcher: "LLMatcher") -> numpy.ndarray:
    """(vocabulary,) booleans."""
    mask = matcher.compute_logit_bias()
    if matcher.is_error():
        raise ValueError(f"The schema can't be enforced: {matcher.get_error().splitlines()[0][:300]}")
    return numpy.frombuffer(mask, dtype=numpy.uint8) != 0


def _remember(memory: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    """Forgets what was stored longest ago."""
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > most:
        del memory[next(iter(memory))]
