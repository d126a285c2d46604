import os

import pytest
import torch

from fa_models.modeling_common.backends import flash_package
from tests import runners, tiny


def pytest_configure():
    if not os.environ.get("REQUIRE_GPU"):
        return
    if problem := flash_package.import_problem() if torch.cuda.is_available() else "no CUDA device":
        raise pytest.UsageError(f"REQUIRE_GPU is set, but: {problem}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=runners.params(runners.ALL))
def runner(request):
    """Each backend in turn: see tests/runners.py."""
    with request.param.active():
        yield request.param


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param
