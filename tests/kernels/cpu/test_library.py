import ctypes
import ctypes.util
import shutil
import sys

import pytest
import torch

from fa_models.modeling_common.kernels.cpu import library, ops

from .test_kernels import assert_rounded_once, cases


def test_the_kernels_were_built_and_load():
    assert library.AVAILABLE, library.why_missing


@pytest.mark.skipif(sys.platform != "linux" or not ctypes.util.find_library("omp"), reason="needs Linux and libomp")
def test_they_run_on_the_openmp_runtime_that_torch_has_on_a_mac(tmp_path, monkeypatch, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    copy = shutil.copy(library._library._name, tmp_path)  # the original keeps torch's runtime
    monkeypatch.setattr(library, "_library", library.open_library(copy, ctypes.CDLL(ctypes.util.find_library("omp"))))
    for _ in cases(3):
        x, weight = torch.randn(60, 64), torch.randn(200, 64) / 8
        assert_rounded_once(ops.linear(x, weight, None), x.double() @ weight.double().T)
