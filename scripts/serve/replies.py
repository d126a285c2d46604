"""OpenAI's shapes for an answer, whole or in chunks."""

import secrets
import time
from typing import Any

from .choice import Choice, Delta, Scored
from .tool_calls import Call

Json = dict[str, Any]
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Reply:
    PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, model: str, choices: list[Choice], n: int) -> None:
        self.choices, self.n = choices, n
        self.is_scored = choices[0].settings["logprobs"]
        self.head = {"id": f"{self.PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, answers: list[Delta]) -> Json:
        choices = [self._choice(answer, is_chunk=False) for answer in answers]
        return self.head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(delta, is_chunk=True)])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self.head | {"object": self.CHUNK, "choices": choices}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        logprobs = self._logprobs(delta.scored) if self.is_scored else None
        common = {"index": delta.index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return common | self._content(delta, is_chunk)

    def _usage(self) -> Json:
        firsts = self.choices[:: self.n]  # a prompt counts once, however many answers it has
        prompt, completion = sum(len(c.prompt.ids) for c in firsts), sum(c.token_count for c in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }

    def _content(self, delta: Delta, is_chunk: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, scored: list[Scored]) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([opening | {"index": choice.index}]) for choice in self.choices]

    def _content(self, delta: Delta, is_chunk: bool) -> Json:
        calls = [_call(call) | ({"index": i} if is_chunk else {}) for i, call in enumerate(delta.calls)]
        message: Json = {"tool_calls": calls} if calls else {}
        if is_chunk:
            return {"delta": message | ({"content": delta.text} if delta.text else {})}
        content = None if calls and not delta.text else delta.text
        return {"message": {"role": "assistant", "content": content, "refusal": None} | message}

    def _logprobs(self, scored: list[Scored]) -> Json:
        def entry(content: bytes, logprob: float | None) -> Json:
            return {"token": _spelling(content), "bytes": list(content), "logprob": _finite(logprob)}

        entries = [
            entry(token.content, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in scored
        ]
        return {"content": entries, "refusal": None}


class CompletionReply(Reply):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta, is_chunk: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, scored: list[Scored]) -> Json:
        def best(token: Scored) -> Json | None:
            """The token itself is always among them. Of two that are spelt alike, the likelier stays."""
            found: Json = {}
            for content, logprob in (*token.alternatives, (token.content, token.logprob)):
                found.setdefault(_spelling(content), _finite(logprob))
            return None if token.logprob is None else found

        return {
            "tokens": [_spelling(token.content) for token in scored],
            "token_logprobs": [_finite(token.logprob) for token in scored],
            "top_logprobs": [best(token) for token in scored],
            "text_offset": [token.offset for token in scored],
        }


def _call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _spelling(content: bytes) -> str:
    """A token that is only part of a character is spelt by its bytes."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > IMPOSSIBLE else IMPOSSIBLE
