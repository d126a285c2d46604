"""What one rendering of a chat template may cost, and what each of its operations does cost.

Work is counted in steps and not in seconds, so a template gets the same answer on every machine. An operation is paid
for before it runs, since nothing can stop `"a" * 10**12` halfway.
"""

import re
import string
from collections.abc import Mapping, Sequence, Set, Sized, ValuesView
from typing import Any

import jinja2.utils

MAX_TEMPLATE_LENGTH, MAX_TEMPLATE_SYMBOLS = 2**21, 2**18
MAX_INTEGER_BITS = 2**12
STEPS, STEPS_PER_VALUE, STEPS_PER_CHARACTER = 500_000, 1000, 10
LENGTH, LENGTH_PER_CHARACTER = 2**22, 16
_CHARACTERS_PER_STEP = 256

# Filters, tests and methods by their cost. Any other is taken to cost the square of its operands, as the worst do.
_CONSTANT = {"length", "count", "first", "last", "default", "d", "attr", "get", "items", "keys", "values"}
_ONE_PASS = {
    *("string", "safe", "lower", "upper", "capitalize", "escape", "e", "int", "float", "abs", "splitlines", "copy"),
    *("startswith", "endswith", "removeprefix", "removesuffix", "isdigit", "isspace", "isalpha"),
    *("in", "eq", "equalto", "==", "ne", "!=", "lt", "gt", "le", "ge", "sameas"),
}
_SEARCHES = {"trim", "strip", "lstrip", "rstrip", "split", "rsplit", "partition", "rpartition"}
_SEARCHES |= {"find", "rfind", "index", "rindex", "count"}
_ITEM_BY_ITEM = {
    *("list", "map", "select", "reject", "selectattr", "rejectattr", "sort", "dictsort", "reverse"),
    *("min", "max", "title"),
}


class OverBudgetError(Exception):
    """The message says what the template did."""


class Budget:
    """The limits grow with the chat, so that they never refuse a real template for a long one."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.steps, self.written = 0, 0
        self.max_steps = self.max_length = float("inf")
        size = self.weigh(variables)
        values = self.steps - size // _CHARACTERS_PER_STEP
        self.max_steps = STEPS + STEPS_PER_VALUE * values + STEPS_PER_CHARACTER * size
        self.max_length = LENGTH + LENGTH_PER_CHARACTER * size

    def spend(self, steps: int) -> None:
        self.steps += max(steps, 1)
        if self.steps > self.max_steps:
            raise OverBudgetError(f"takes more than {self.max_steps:,} steps")

    def allow(self, length: int) -> None:
        if length > self.max_length:
            raise OverBudgetError(f"builds a value or a prompt of more than {self.max_length:,} characters")

    def write(self, value: Any) -> None:
        self.written += self.weigh(value)
        self.allow(self.written)

    def weigh(self, *values: Any) -> int:
        """Pays for reading the values, and gives their length as text, roughly. What is in twice counts twice."""
        length, waiting = 0, list(values)
        while waiting:
            value, length = waiting.pop(), length + 1
            if isinstance(value, str | bytes | range):
                length += len(value)
            elif isinstance(value, int):
                _allow_bits(value.bit_length())
                length += value.bit_length() // 3
            elif isinstance(value, jinja2.utils.Namespace):
                waiting += object.__getattribute__(value, "__dict__").values()
            elif isinstance(value, Mapping | list | tuple | Set | ValuesView):
                self.spend(len(value))
                waiting += [*value, *value.values()] if isinstance(value, Mapping) else value
        self.allow(length)
        self.spend(length // _CHARACTERS_PER_STEP)
        return length

    def operate(self, operator: str, left: Any, right: Any) -> None:
        self.weigh(left, right)
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**" and abs(left) > 1:
                _allow_bits((left.bit_length() - 1) * right)
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            self.allow(self.weigh(repeated) * times if isinstance(repeated, Sized) else 0)
        elif operator == "%" and isinstance(left, str | bytes):
            self._format(str(left), [right], has_braces=False)

    def apply(self, name: str, subject: Any, arguments: list[Any], is_method: bool = False) -> None:
        """Pays for a filter, a test or a method."""
        others = self.weigh(*arguments)
        if name in _CONSTANT and not (is_method and name == "count"):
            return
        length = self.weigh(subject)
        # What a number asks for, such as a width, is as much as a text of that length.
        asked = others + sum(abs(argument) for argument in arguments if isinstance(argument, int))
        if name in _SEARCHES:
            self.spend(length * others // _CHARACTERS_PER_STEP // 16)
        elif name == "join":
            items, separator = (arguments[0], length) if is_method else (subject, others)
            self.spend(len(items) * (1 + separator // _CHARACTERS_PER_STEP))
            self.allow(len(items) * separator)
        elif name in _ITEM_BY_ITEM:
            self.spend(len(subject) * (1 + others // 16) if isinstance(subject, Sized) else 0)
        elif name == "replace" and not isinstance(subject, bytes):
            self.allow(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
        elif name == "indent":
            self.allow((len(str(subject).splitlines()) + 1) * asked)
        elif name == "tojson":  # an item is indented once for each level that it is down
            self.allow(_levels(subject) * asked)
        elif name in ("format", "format_map"):
            self._format(str(subject), arguments, has_braces=is_method)
        elif name not in _ONE_PASS:
            self.spend((length + asked) ** 2 // _CHARACTERS_PER_STEP)
            self.allow(length * asked)

    def _format(self, pattern: str, arguments: Sequence[Any], has_braces: bool) -> None:
        """A field takes at most the width that it states, and all the arguments."""
        self.spend(pattern.count("{" if has_braces else "%"))
        if has_braces:
            fields = [spec or "" for _, name, spec, _ in string.Formatter().parse(pattern) if name is not None]
        else:
            fields = re.findall(r"%(?:\([^%()]*\))?([-+ #\d.*(]*)", pattern)
        if re.search(r"{" if has_braces else r"[*(]", "".join(fields)):
            raise OverBudgetError("takes a format's width from a variable, which has no bound")
        widths = (int(digits) for field in fields for digits in re.findall(r"\d+", field))
        self.allow(sum(widths) + len(fields) * self.weigh(*arguments))


def _allow_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverBudgetError(f"computes a number of more than {MAX_INTEGER_BITS:,} bits")


def _levels(value: Any, depth: int = 1) -> int:
    """The sum of how deep each item lies."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth + sum(_levels(item, depth + 1) for item in items)
