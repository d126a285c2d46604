"""Runs a chat template. It is untrusted code, so it runs in Jinja's sandbox."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils


class ChatTemplateError(jinja2.TemplateError, ValueError):
    """The template refused the messages or is broken. Scripts written for transformers catch `TemplateError`."""


def run(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(variables)
    except ChatTemplateError:
        raise
    except Exception as error:  # a template can raise whatever Python's operators can
        raise ChatTemplateError(f"The chat template failed with {type(error).__name__}: {error}") from error


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    # With no loader, `include`, `import` and `extends` have no file to reach.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        # Functions in place of the classes, whose unbound methods (`dict.clear(message)`) get past the sandbox.
        dict=lambda *args, **items: dict(*args, **items),
        namespace=lambda *args, **items: _Namespace(*args, **items),
    )
    return sandbox.from_string(template)


class _Namespace(jinja2.utils.Namespace):
    """Hides attributes such as `__html__`, which filters would call without asking the sandbox."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise ChatTemplateError(f"The chat template refused the messages: {message}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
