"""One answer: from the tokens of an engine's request to text, logprobs and tool calls."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...modeling_common.engine.request import Request
from ...modeling_common.text.constraints import Vocabulary
from ...modeling_common.text.incremental import IncrementalDecoder
from ...modeling_common.text.tokenizer import AutoTokenizer
from .splitter import Splitter
from .tool_calls import Call, Tools


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # if the client sent it as text
    starts: Sequence[int] = ()  # where each token starts in that text


class Scored(NamedTuple):
    """A token with its logprob, which a prompt's first token lacks."""

    content: bytes
    offset: int  # in characters, from the start of the choice's text
    logprob: float | None
    alternatives: list[tuple[bytes, float]]  # the likeliest first


@dataclass
class Delta:
    """What a choice has gained."""

    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.scored += later.scored
        self.calls, self.finish_reason = later.calls, later.finish_reason


@dataclass
class Reading:
    """How the choices of one request are read."""

    tokenizer: AutoTokenizer
    vocabulary: Vocabulary
    stop: list[str]
    is_chat: bool  # a chat's answer is a text of its own, and a completion goes on with its prompt
    echo: bool = False
    tools: Tools | None = None


class Choice:
    def __init__(self, index: int, prompt: Prompt, settings: dict[str, Any], reading: Reading) -> None:
        """`settings` are keywords for `Engine.add`."""
        self.index, self.prompt, self.settings, self.reading = index, prompt, settings, reading
        self.token_count, self.cached_tokens, self.is_finished = 0, 0, False
        context = () if reading.is_chat else prompt.ids
        # SentencePiece writes a newline as a byte token, and a stop string or a call's marker can't wait for the next.
        self._decoder = IncrementalDecoder(reading.tokenizer, context, skip_special_tokens=True, eager=True)
        self._stops, self._characters, self._owes_echo = Splitter(reading.stop), 0, reading.echo
        self._calls = reading.tools.splitter() if reading.tools else Splitter([])
        self._markers = reading.tools.marker_tokens() if reading.tools else {}

    def advance(self, request: Request) -> Delta:
        """Takes the tokens that are new. At a stop string it finishes, and the request should then be cancelled."""
        delta = self._echo(request) if self._owes_echo else Delta(self.index)
        self.cached_tokens, text = request.cached_tokens, ""
        while self.token_count < len(request.generated_tokens) and not self._stops.has_found:
            position, self.token_count = self.token_count, self.token_count + 1
            token = request.generated_tokens[position]
            is_end = token in self.reading.vocabulary.eos
            # Evaluation tools count on a completion having an entry for every token, its last included.
            if request.logprobs and not (is_end and self.reading.is_chat):
                delta.scored.append(self._scored(token, request.logprobs, request.top_logprobs, position))
            piece = "" if is_end else self._markers.get(token) or self._decoder.add([token])
            self._characters += len(piece)
            text += self._stops.add(piece)
        if request.is_finished():
            text += self._stops.add(self._decoder.finish())
            text += "" if self._stops.has_found else self._stops.kept
        delta.text += self._calls.add(text)
        if request.is_finished() or self._stops.has_found:
            self._finish(delta, "stop" if self._stops.has_found else request.finish_reason)
        return delta

    def _finish(self, delta: Delta, reason: str | None) -> None:
        rest = self._calls.kept
        if self.reading.tools and self._calls.has_found:
            delta.calls, rest = self.reading.tools.read(rest)
        delta.text += rest
        delta.finish_reason, self.is_finished = "tool_calls" if delta.calls and reason == "stop" else reason, True

    def _echo(self, request: Request) -> Delta:
        ids, text, starts = self.prompt
        if text is None:
            decoder = IncrementalDecoder(self.reading.tokenizer, eager=True)
            pieces = [decoder.add([token]) for token in ids]
            text, starts = "".join(pieces) + decoder.finish(), [0, *itertools.accumulate(map(len, pieces))]
        delta, scores = Delta(self.index, text), (request.prompt_logprobs, request.prompt_top_logprobs)
        for position, token in enumerate(ids if self.settings["prompt_logprobs"] else ()):
            self._characters = starts[position]
            delta.scored.append(self._scored(token, *scores, position - 1))
        self._characters, self._owes_echo = len(delta.text), False
        return delta

    def _scored(self, token: int, logprobs: list[float], best: Sequence[dict[int, float]], position: int) -> Scored:
        bytes_of = self.reading.vocabulary.bytes_of
        if position < 0:
            return Scored(bytes_of(token), 0, None, [])
        alternatives = [(bytes_of(other), logprob) for other, logprob in best[position].items()] if best else []
        return Scored(bytes_of(token), self._characters, logprobs[position], alternatives)
