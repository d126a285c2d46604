"""The prompt and answer files of `fa-models generate`. Both are stored formats: see docs/command.md."""

import io
import json
from pathlib import Path
from typing import Any

Request = dict[str, Any]  # a line's "prompt" or "messages", with its "id" and "tools" if it has them

_REQUEST_KEYS = ("id", "prompt", "messages", "tools")
_ROLES = ("system", "user", "assistant", "tool", "ipython")
# Unknown keys are ignored, since they may be the user's own data. These look like settings, so they are refused.
_FLAG_KEYS = {"system", "max_new_tokens", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"}
_FLAG_KEYS |= {"do_sample", "repetition_penalty", "stop_strings"}
_ANSWER_START = b'{"line": '


def read_requests(path: Path) -> dict[int, Request]:
    """The request on each line that isn't blank, by the line's number, which counts from 1."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: The text is not UTF-8. Save the file as UTF-8.") from error
    requests = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):  # splitlines() would also split at U+2028
        if line.strip():
            try:
                requests[number] = _parse_request(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from error
    if not requests:
        raise ValueError(f"{path} holds no prompts.")
    return requests


def _parse_request(line: str) -> Request:
    try:
        record = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Not valid JSON at column {error.colno} ({error.msg}). Put one object on each line."
        ) from None
    if not isinstance(record, dict):
        raise ValueError('Expected an object like {"prompt": "..."}, one on each line.')
    record = {key: value for key, value in record.items() if value is not None}  # tables export empty cells as null
    if ("prompt" in record) == ("messages" in record):
        raise ValueError(f'Expected either "prompt" or "messages", but the keys with a value are {list(record)}.')
    if flags := sorted(_FLAG_KEYS & record.keys()):
        raise ValueError(f'"{flags[0]}" can\'t be set on a line. Flags set it for the whole file.')
    if type(record.get("id", "")) not in (str, int):
        raise ValueError('"id" must be a string or a whole number.')
    if "prompt" in record and not isinstance(record["prompt"], str):
        raise ValueError('"prompt" must be a string. A conversation goes in "messages".')
    if "prompt" in record and "tools" in record:
        raise ValueError('"tools" needs "messages", not "prompt".')
    messages = record.get("messages")
    if "messages" in record and not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError('"messages" must be a list like [{"role": "user", "content": "Hello"}], with text as content.')
    for message in messages or ():
        if message.get("role") not in _ROLES:  # some templates skip a role that they don't know
            raise ValueError(f'A message\'s "role" is one of {", ".join(_ROLES)}, not {message.get("role")!r}.')
    request = {key: record[key] for key in _REQUEST_KEYS if key in record}
    format_answer(0, request, "", "")  # raises now if the text can't be written as UTF-8, such as a lone surrogate
    return request


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and (isinstance(message.get("content"), str) or "tool_calls" in message)


def format_answer(number: int, request: Request, answer: str, finish_reason: str) -> bytes:
    record = {"line": number, **request, "answer": answer, "finish_reason": finish_reason}
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def read_answered(path: Path, requests: dict[int, Request]) -> tuple[set[int], int]:
    """The numbers of the input lines that `path` answers, and how many of its bytes hold those answers.

    That is the whole file, unless its last line was cut off while it was being written.
    """
    answered, size = set(), 0
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if line.strip():
            try:
                record = json.loads(line)
                request, _ = requests.get(record["line"]), record["answer"]
            except (ValueError, KeyError, TypeError) as error:
                torn = not line.endswith((b"\n", b"\r")) and _ANSWER_START.startswith(line[: len(_ANSWER_START)])
                if torn and isinstance(error, ValueError):
                    break
                raise ValueError(f"{path}, line {number}: This is not an answer, so it can't be resumed.") from error
            if request != {key: record[key] for key in _REQUEST_KEYS if key in record}:
                raise ValueError(
                    f"{path}, line {number}: This answers something other than line {record['line']} of the input. "
                    "Resume with the same input, or choose another --output."
                )
            answered.add(record["line"])
        size += len(line)
    return answered, size
