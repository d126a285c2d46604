"""Describes the public interface of whichever fa_models is imported, and compares two such descriptions."""

import argparse
import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import fa_models
from fa_models.scripts.main import build_parser

STORED = Path(__file__).parent / "stored"
MODEL_FILES = Path(__file__).parent / "model_files"
REQUIRED = "required"
SPECIAL_METHODS = ("__init__", "__call__", "__len__", "__iter__", "__next__")


def public_objects():
    """{(module, name): object} for what the package exports, and for what the released model files import from it."""
    names = [(module.__name__, name) for module in (fa_models, fa_models.cache_utils) for name in module.__all__]
    for path in sorted(MODEL_FILES.glob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fa_models"):
                names += [(node.module, alias.name) for alias in node.names]
    return {(module, name): getattr(importlib.import_module(module), name) for module, name in names}


def describe():
    """{name: {parameter: traits}}, in the parameters' order. A command's parameters are its flags."""
    interface = {}
    for (module, name), value in public_objects().items():
        path = f"{module}.{name}"
        interface[path] = {} if inspect.isclass(value) else parameters_of(value)
        if inspect.isclass(value):
            interface |= {f"{path}.{member}": parameters for member, parameters in members_of(value).items()}
    interface["generate's settings"] = {name: {"kind": "keyword"} for name in vars(fa_models.GenerationConfig())}
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return interface | {f"fa-models {name}": flags_of(parser) for name, parser in commands.choices.items()}


def members_of(cls):
    """Its methods, properties and fields, without those that it inherits from torch or from Python."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("fa_models")]
    names = {name for base in own for name in vars(base) if not name.startswith("_") or name in SPECIAL_METHODS}
    fields = {field.name: field.default for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    members = {}
    for name in sorted(names - fields.keys()):
        member = getattr(cls, name)
        members[name] = parameters_of(member) if inspect.isfunction(member) or inspect.ismethod(member) else {}
    if fields:
        members["fields"] = {name: {"kind": "keyword", "default": shown(value)} for name, value in fields.items()}
    return members


def parameters_of(function):
    parameters = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {"kind": "keyword"}
        elif name != "self":
            kind = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else "positional"
            parameters[name] = {"kind": kind, "default": shown(parameter.default)}
    return parameters


def flags_of(parser):
    flags = {}
    for action in parser._actions:
        traits = {
            "kind": "keyword" if action.option_strings else "positional",
            "default": REQUIRED if action.required else shown(action.default),
            "values": action.nargs,
            "choices": action.choices and list(action.choices),
        }
        flags |= dict.fromkeys(action.option_strings or [action.dest], traits)
    return flags


def shown(default):
    return REQUIRED if default is inspect.Parameter.empty or default is dataclasses.MISSING else repr(default)


def breaks(old, new):
    """Yields each way in which a program written for `old` could fail on `new`. Additions are none."""
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
        else:
            yield from (f"{name}: {change}" for change in parameter_breaks(parameters, new[name]))


def parameter_breaks(old, new):
    before, after = ([name for name, traits in each.items() if traits["kind"] == "positional"] for each in (old, new))
    if after[: len(before)] != before:
        yield f"the positional arguments were {before}, and are {after}"
    for name, traits in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for trait in ("default", "values"):
            if traits.get(trait) not in (REQUIRED, new[name].get(trait)):
                yield f"the {trait} of {name} changed from {traits.get(trait)} to {new[name].get(trait)}"
        if (choices := new[name].get("choices")) and not set(traits.get("choices") or [None]) <= set(choices):
            yield f"{name} takes only {choices}"
    for name, traits in new.items():
        if name not in old and traits.get("default") == REQUIRED:
            yield f"{name} is new and required"
