"""One request's tools: the grammar that enforces a call, and reading calls back from the model's text."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...modeling_common.text.constraints import json_rule
from ...modeling_common.text.tokenizer import AutoTokenizer
from .protocol import Function
from .splitter import JsonSplitter, Splitter
from .tool_formats import ID_LENGTH, CallFormat


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class Tools:
    format: CallFormat
    tokenizer: AutoTokenizer
    functions: list[Function]  # those that may be called
    is_required: bool
    allows_several: bool

    def marker_tokens(self) -> dict[int, str]:
        """The format's markers that are tokens of their own. Decoding would drop the special ones."""
        ids = {self.tokenizer.backend_tokenizer.token_to_id(m): m for m in (self.format.opening, self.format.closing)}
        return {token: marker for token, marker in ids.items() if token is not None and marker}

    def splitter(self) -> Splitter:
        return Splitter([self.format.opening]) if self.format.opening else JsonSplitter()

    def read(self, text: str) -> tuple[list[Call], str]:
        """The calls at the start of `text`, and the rest of it. What is no call of a known function stays text."""
        calls: list[Call] = []
        while opening := re.match(rf"[\s;]*{re.escape(self.format.opening)}\s*", text):
            try:
                value, end = json.JSONDecoder().raw_decode(text, opening.end())
                calls += [self._call(each) for each in (value if isinstance(value, list) else [value])]
            except (ValueError, RecursionError):
                break
            text = text[end:].lstrip().removeprefix(self.format.closing).lstrip()
        return calls if self.allows_several else calls[:1], text

    def _call(self, value: Any) -> Call:
        if not isinstance(value, dict) or value.get("name") not in [function.name for function in self.functions]:
            raise ValueError("It calls no known function.")
        arguments = value.get("arguments", value.get("parameters", {} if self.format.opening else None))
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("Its arguments are no object.")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return Call(secrets.token_hex(ID_LENGTH)[:ID_LENGTH], value["name"], text)

    def grammar(self, answer_schema: dict[str, Any] | None) -> str | None:
        """In Lark's syntax, or None if the model may write anything. `answer_schema` is for an answer with no call."""
        if not (self.is_required or answer_schema is not None or any(function.strict for function in self.functions)):
            return None
        form, tokens = self.format, {marker: f"<[{token}]>" for token, marker in self.marker_tokens().items()}
        opening, closing = (tokens.get(m) or (json.dumps(m) if m else "") for m in (form.opening, form.closing))
        gap = "GAP?" if form.opening else ""
        several = self.allows_several
        value = "call" if not form.is_list else '"[" call (", " call)* "]"' if several else '"[" call "]"'
        if form.is_list and not self.is_required and answer_schema is None:
            value = f'({value} | "[]")'  # a model that has begun may still make no call
        block = f"{gap} {value} {f'{gap} {closing}' if closing else ''}"
        rules = {
            "GAP": r"/[ \n]/",
            "TEXT": "/(?s:.*)/",
            "after_opening": block + (f" ({gap} {opening} {block})*" if several and not form.is_list else ""),
            "call": " | ".join(self._call_rule(function) for function in self.functions),
        }
        calls = f"{opening} after_opening"
        if self.is_required:
            rules["start"] = calls
        elif answer_schema is not None:
            rules["start"] = f"{calls} | {json_rule(answer_schema)}"
        elif not form.opening:
            rules["start"] = rf"{calls} | /\s*[^{{\s](?s:.*)/"
        elif form.opening in tokens:
            rules["start"] = f"TEXT ({calls})?"
        else:
            rules |= {"start": "TEXT | lead after_opening", "lead[lazy]": f"TEXT {opening}"}
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _call_rule(self, function: Function) -> str:
        """Each schema stays a document of its own, so that its references resolve."""
        # In JSON's own pieces: llguidance takes the longest piece and never backs up, so a longer one would shut out
        # an answer in JSON that starts alike.
        head = ["{", '"name"', ": ", f'"{function.name}"', ", ", f'"{self.format.arguments_key}"', ": "]
        parameters = function.parameters if self.is_required or function.strict else {}
        return " ".join([*map(json.dumps, head), json_rule(parameters | {"type": "object"}), '"}"'])
