"""Runs a chat template. It is untrusted code, so it runs in Jinja's sandbox, and pays for what it does."""

import itertools
import json
from collections.abc import Callable, Iterator, Sized
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.visitor import NodeTransformer

from .template_budget import MAX_TEMPLATE_LENGTH, MAX_TEMPLATE_SYMBOLS, Budget, OverBudgetError

_BUDGET = "the budget"  # a variable that no template can spell
_NODES_PER_STEP = 8


class ChatTemplateError(jinja2.TemplateError, ValueError):
    """The template refused the messages or is broken. Scripts written for transformers catch `TemplateError`."""


def run(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(variables | {_BUDGET: Budget(variables)})
    except ChatTemplateError:
        raise
    except OverBudgetError as error:
        raise ChatTemplateError(f"The chat template is over its limits: it {error}. Pass another one.") from error
    except Exception as error:  # a template can raise whatever Python's operators can, RecursionError included
        raise ChatTemplateError(f"The chat template failed with {type(error).__name__}: {error}") from error


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    sandbox = _Sandbox()
    if len(template) > MAX_TEMPLATE_LENGTH or any(itertools.islice(sandbox.lex(template), MAX_TEMPLATE_SYMBOLS, None)):
        raise OverBudgetError(f"has more than {MAX_TEMPLATE_LENGTH:,} characters or {MAX_TEMPLATE_SYMBOLS:,} symbols")
    return sandbox.from_string(_Metering().visit(sandbox.parse(template)).set_environment(sandbox))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Charges for operators, filters, tests and calls. With no loader, `include` and its like have no file to reach."""

    intercepted_binops = frozenset(jinja2.sandbox.SandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationBlock]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters = {name: _charged(name, each) for name, each in (self.filters | {"tojson": _to_json}).items()}
        self.filters["charge"] = _charge
        self.tests = {name: _charged(name, each, is_test=True) for name, each in self.tests.items()}
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_refuse,
            strftime_now=_now,
            # Functions in place of the classes, whose unbound methods (`dict.clear(message)`) get past the sandbox.
            dict=lambda *args, **items: dict(*args, **items),
            namespace=lambda *args, **items: _Namespace(*args, **items),
        )

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        context[_BUDGET].operate(operator, left, right)
        return _charge(context, super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = context[_BUDGET]
        if isinstance(function, Macro | LoopContext):  # their bodies pay for themselves
            budget.spend(len(args) + len(kwargs))
            return super().call(context, function, *args, **kwargs)
        args = tuple(map(_listed, args))
        given = [*args, *(value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars"))]
        # The sandbox hands out a string's `format` inside a wrapper.
        method = function if hasattr(function, "__self__") else getattr(function, "__wrapped__", None)
        owner = getattr(method, "__self__", None)
        if method and isinstance(owner, Sized | int | type) and not isinstance(owner, LoopContext):
            budget.apply(method.__name__, owner, given, is_method=True)
        else:
            budget.weigh(*given)
        return _charge(context, super().call(context, function, *args, **kwargs))


def _charged(name: str, function: Any, is_test: bool = False) -> Callable[..., Any]:
    @jinja2.pass_context  # which also keeps Jinja from running it while it compiles
    def charged(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_test and not (args or kwargs or name in ("lower", "upper", "odd", "even", "filter", "test")):
            return function(subject)  # it looks at the type alone
        subject = _listed(subject)
        keywords = sorted(kwargs, key=lambda keyword: (keyword != "old", keyword != "new"))  # in `replace`'s order
        context[_BUDGET].apply(name, subject, [*args, *map(kwargs.get, keywords)])
        return _charge(context, context.call(function, subject, *args, **kwargs))

    return charged


@jinja2.pass_context
def _charge(context: Context, value: Any, steps: int = 0, is_written: bool = False) -> Any:
    budget = context[_BUDGET]
    if is_written:
        budget.write(value)
    elif steps:
        budget.spend(int(steps))
    else:
        budget.weigh(value)
    return value


def _listed(value: Any) -> Any:
    """What `map` or `select` has yet to produce can't be weighed."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value


class _Metering(NodeTransformer):
    """Adds a charge to what Jinja compiles into plain Python: loops, macros, output, `~`, comparisons and slices."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            steps = 1 + len(list(node.find_all(nodes.Node))) // _NODES_PER_STEP
            node.body.insert(0, nodes.ExprStmt(self.charged(nodes.Const(None), steps), lineno=node.lineno))
            if isinstance(node, nodes.For) and node.test:
                node.test = self.charged(node.test, steps)
        elif isinstance(node, nodes.Output):
            node.nodes = [self.charged(child, 0, True) for child in node.nodes]
        elif isinstance(node, nodes.Concat):  # its parts are weighed together, before they are joined
            return nodes.Filter(self.charged(nodes.List(node.nodes)), "join", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = self.charged(node.expr)
        elif isinstance(node, nodes.Pair):
            node.key = self.charged(node.key)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return self.charged(node)
        elif isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Const):
            node.arg = self.charged(node.arg)
        return node

    @staticmethod
    def charged(node: nodes.Node, *arguments: Any) -> nodes.Filter:
        return nodes.Filter(node, "charge", list(map(nodes.Const, arguments)), [], None, None, lineno=node.lineno or 1)


class _Namespace(jinja2.utils.Namespace):
    """Hides attributes such as `__html__`, which filters would call without asking the sandbox."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise ChatTemplateError(f"The chat template refused the messages: {message}")


def _now(format: str) -> str:
    if len(format) > 1000:  # each field may be padded to hundreds of characters
        raise OverBudgetError("asks for a date in a format of more than 1,000 characters")
    return datetime.now().strftime(format)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
