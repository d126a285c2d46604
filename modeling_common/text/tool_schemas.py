"""Describes a Python function to a model, from its type hints and its docstring in Google's style."""

import contextlib
import enum
import inspect
import json
import re
import textwrap
import types
import typing
from collections.abc import Callable
from typing import Any

_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES |= {list: "array", tuple: "array", dict: "object"}


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """The JSON schema that transformers makes of the function."""
    name = function.__name__
    if not (docstring := inspect.getdoc(function)):
        raise ValueError(f"The tool {name} needs a docstring that describes it and its arguments.")
    summary, *parts = re.split(r"^[ \t]*(Args|Returns|Raises):", docstring, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    descriptions, hints = _descriptions(sections.get("Args", "")), typing.get_type_hints(function)
    properties, required = {}, []
    for argument, parameter in inspect.signature(function).parameters.items():
        if argument in ("self", "cls") and argument not in hints:
            continue
        if argument not in hints or argument not in descriptions:
            raise ValueError(f'The tool {name} needs a type hint and a line under "Args:" for its {argument!r}.')
        try:
            properties[argument] = _schema(hints[argument]) | descriptions[argument]
        except TypeError as error:
            raise TypeError(f"The tool {name} can't take {argument!r}: {error} Write its schema as a dict.") from error
        required += [argument] if parameter.default is parameter.empty else []
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    described = {"name": name, "description": summary.strip(), "parameters": parameters}
    with contextlib.suppress(KeyError, TypeError):  # a model can make the call without knowing what comes back
        result = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        described["return"] = _schema(hints["return"]) | result
    return {"type": "function", "function": described}


def _descriptions(section: str) -> dict[str, dict[str, Any]]:
    """Each `name (type): text (choices: [...])`, where the type and the choices are optional."""
    _, *parts = re.split(r"^(\w+)[ \t]*(?:\([^()\n]*\))?:", textwrap.dedent(section), flags=re.MULTILINE)
    described = {}
    for name, lines in zip(parts[::2], parts[1::2], strict=True):
        text, choices = " ".join(line.strip() for line in lines.splitlines() if line.strip()), {}
        if match := re.fullmatch(r"(.*?)\s*\(choices:(.*)\)", text, flags=re.IGNORECASE):
            text, choices = match[1], {"enum": [c.strip() if isinstance(c, str) else c for c in json.loads(match[2])]}
        described[name] = choices | {"description": text}
    return described


def _schema(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal or isinstance(hint, enum.EnumMeta):
        values = list(arguments) or [member.value for member in hint]
        return {"type": _one_or_all([_schema(type(value))["type"] for value in values]), "enum": values}
    if origin in (typing.Union, types.UnionType):
        options = [_schema(option) for option in arguments if option is not type(None)]
        nullable = {"nullable": True} if len(options) < len(arguments) else {}
        if len(options) == 1:
            return options[0] | nullable
        if all(list(option) == ["type"] for option in options):
            return {"type": _one_or_all(sorted(option["type"] for option in options))} | nullable
        return {"anyOf": options} | nullable
    if origin not in _TYPES:
        raise TypeError(f"JSON has nothing like {hint!r}.")
    schema: dict[str, Any] = {"type": _TYPES[origin]}
    if arguments and origin is tuple:
        return schema | {"prefixItems": [_schema(item) for item in arguments]}
    if arguments:
        schema["items" if origin is list else "additionalProperties"] = _schema(arguments[-1])
    return schema


def _one_or_all(names: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct
