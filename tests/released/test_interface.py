"""Programs written against release 0.1.0 keep working: names, arguments and flags may be added, and none may go."""

import json

import pytest

from tests.released import interface
from tests.released.interface import REQUIRED, STORED, breaks

RELEASED = json.loads((STORED / "interface.json").read_text())


def test_every_released_name_argument_and_flag_is_kept():
    assert list(breaks(RELEASED, interface.describe())) == []


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, None),
        (lambda a=0, b=1, d=3: None, None),
        (lambda a, *, b=1, d=3: None, "positional arguments"),
        (lambda a, c=2, b=1, *, d=3: None, "positional arguments"),
        (lambda a, b=1: None, "d is gone"),
        (lambda a, b=2, *, d=3: None, "default of b"),
        (lambda a, b, *, d=3: None, "default of b"),
        (lambda a, b=1, *, d=3, e: None, "e is new and required"),
    ],
)
def test_only_additions_to_a_signature_pass(function, cause):
    old, new = ({"f": interface.parameters_of(each)} for each in (lambda a, b=1, *, d=3: None, function))
    found = list(breaks(old, new))
    assert [cause in change for change in found] == ([True] if cause else [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"choices": ["sdpa", "eager"]}, "takes only"), ({"default": REQUIRED}, "default"), ({"values": 0}, "values")],
)
def test_a_narrowed_flag_or_a_missing_command_is_found(change, cause):
    flags = RELEASED["fa-models chat"]
    (found,) = breaks({"chat": flags}, {"chat": flags | {"--attn": flags["--attn"] | change}})
    assert cause in found
    assert list(breaks({"chat": flags}, {})) == ["chat is gone"]
