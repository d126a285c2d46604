import sys
import types
from pathlib import Path
from unittest import mock

import pytest

import fa_models
from fa_models import AutoConfig, AutoModelForCausalLM


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(AutoConfig._by_model_type), mock.patch.dict(AutoModelForCausalLM._by_config):
        yield


@pytest.fixture
def run_file(monkeypatch):
    """Imports a file afresh, with its imports made absolute and with each (old, new) edit made to its text."""

    def run(path, *edits):
        text = Path(path).read_text().replace("from .", "from fa_models.")
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        monkeypatch.setitem(sys.modules, "my_model", module := types.ModuleType("my_model"))
        exec(compile(text, "my_model.py", "exec"), vars(module))
        return module

    return run


@pytest.fixture
def fork(run_file):
    """A copy of one of today's model files, outside the package."""
    return lambda family, *edits: run_file(getattr(fa_models, family).__file__, *edits)
