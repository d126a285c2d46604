"""The ways in which models write a tool call, and how a chat tells a model about its tools."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from ...modeling_common.text.tokenizer import AutoTokenizer

Json = dict[str, Any]
ID_LENGTH = 9  # Mistral's templates take no other, and only letters and digits


@dataclass(frozen=True)
class CallFormat:
    opening: str = ""
    closing: str = ""
    is_list: bool = False  # whether the calls stand in one JSON list, or each has its own opening
    arguments_key: str = "arguments"

    @property
    def takes_several(self) -> bool:
        return bool(self.opening)

    def write(self, calls: list[Json]) -> str:
        objects = [{"name": call["name"], self.arguments_key: call["arguments"]} for call in calls]
        values = [objects] if self.is_list else objects
        return "".join(self.opening + json.dumps(value, ensure_ascii=False) + self.closing for value in values)


TAGGED_LIST = CallFormat("<tool_call>", "</tool_call>", is_list=True)  # SmolLM2's
TAGS = CallFormat("<tool_call>", "</tool_call>")  # Hermes', and that of many other fine-tunes
MISTRAL = CallFormat("[TOOL_CALLS]", is_list=True)
LLAMA = CallFormat(arguments_key="parameters")

INSTRUCTIONS = """You can call functions to answer the user's question. These are the tools that you have:
<tools>{tools}</tools>

To make function calls, reply in exactly this format, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>"""
AFTER_RESULTS = "Use the results to answer in plain words."


class ToolChat:
    """Learns a model's format by having its chat template write a call.

    A template that writes none in a known format gets the tools, the calls and their results as the text of messages.
    """

    def __init__(self, tokenizer: AutoTokenizer) -> None:
        call = {"name": "probe", "arguments": {"x": 1}}
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "probe", "description": "x", "parameters": parameters}}
        asked = {"role": "user", "content": "x"}
        made = {"type": "function", "id": "0" * ID_LENGTH, "function": call}
        written = _rendered(tokenizer, [asked, {"role": "assistant", "content": "", "tool_calls": [made]}], [tool])
        # Up to the argument's value: after it, a template may add the call's id.
        starts = {form: "".join(form.write([call]).split()).partition("1")[0] for form in (TAGS, MISTRAL, LLAMA)}
        self.format = next((form for form, start in starts.items() if start in "".join(written.split())), TAGGED_LIST)
        self._takes_system = "probe" in _rendered(tokenizer, [{"role": "system", "content": "probe"}, asked], None)

    def prepare(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json] | None]:
        """The messages and the tools for the chat template."""
        if self.format is not TAGGED_LIST:
            return self._with_known_roles([_with_short_ids(message) for message in messages]), tools or None
        plain = self._as_text(messages)
        if tools:
            instructions = INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
            has_system = plain[0]["role"] == "system"
            plain = _after(instructions, plain) if has_system else [{"role": "system", "content": instructions}, *plain]
        return self._with_known_roles(plain), None

    def _with_known_roles(self, messages: list[Json]) -> list[Json]:
        """Front ends send a system message whatever the model, and some templates refuse or drop it."""
        while not self._takes_system and messages[0]["role"] == "system":
            if len(messages) == 1 or messages[1]["role"] not in ("system", "user"):
                return [messages[0] | {"role": "user"}, *messages[1:]]
            messages = _after(messages[0]["content"], messages[1:])
        return messages

    def _as_text(self, messages: list[Json]) -> list[Json]:
        plain, results = [], ""
        for message, following in zip(messages, [*messages[1:], {}], strict=True):
            if message["role"] == "tool":
                results += f"<tool_response>{message['content']}</tool_response>\n"
                if following.get("role") != "tool":
                    plain.append({"role": "user", "content": results + AFTER_RESULTS})
                    results = ""
            elif calls := message.get("tool_calls"):
                text = message["content"] + self.format.write([call["function"] for call in calls])
                plain.append({"role": "assistant", "content": text})
            else:
                plain.append(message)
        return plain


def _after(text: str, messages: list[Json]) -> list[Json]:
    return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]


def _rendered(tokenizer: AutoTokenizer, messages: list[Json], tools: list[Json] | None) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except ValueError:  # there is no template, or it refuses
        return ""


def _with_short_ids(message: Json) -> Json:
    """A chat may have begun on another server."""

    def short(name: str) -> str:
        is_short = re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", name)
        return name if is_short else hashlib.sha256(name.encode()).hexdigest()[:ID_LENGTH]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message
