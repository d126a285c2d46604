"""Weights quantised by the real torchao package."""

import pytest

from tests import tiny
from tests.doubles import cuda_graph as graph_double
from tests.integrations.checks import IDS, assert_generates_as, load, load_in_transformers

quantization = pytest.importorskip("torchao.quantization")


def test_torchao_int8_weights_with_the_static_cache(family, tmp_path):
    model, theirs = load(family), load_in_transformers(family)
    for quantised in (model, theirs):
        quantization.quantize_(quantised, quantization.Int8WeightOnlyConfig())
    assert (theirs(IDS).logits - tiny.oracle(family)(IDS).logits).abs().max() > 0.01
    assert_generates_as(model, theirs)
    assert_generates_as(model.to("cpu"), theirs)
    with pytest.raises(ValueError, match="quantised"):
        model.save_pretrained(tmp_path)


@pytest.mark.filterwarnings("error:The decode step")
def test_torchao_weights_are_captured_in_a_cuda_graph():
    model, theirs = load(), load_in_transformers()
    model.set_attn_implementation("sdpa")
    for quantised in (model, theirs):
        quantization.quantize_(quantised, quantization.Int8WeightOnlyConfig())
    with graph_double.installed() as graphs:
        assert_generates_as(model, theirs)
    assert graphs.captures == 1 and graphs.replays
