"""What `forward` returns."""

import pytest
import torch

from fa_models import DynamicCache
from tests import runners, tiny

IDS = torch.tensor([tiny.tokens(8)])
FLASH = runners.CPU[0]


def test_outputs_index_as_tuples_and_mappings():
    model = tiny.load()
    out = model(IDS, labels=IDS, use_cache=True)
    assert list(out) == ["loss", "logits", "past_key_values"]
    assert out[0] is out["loss"] is out.loss
    assert out[1:][0] is out[-2] is out.logits
    assert out.hidden_states is None
    (logits,) = model(IDS, return_dict=False)
    FLASH.assert_close(logits, tiny.oracle("llama")(IDS).logits)


def test_a_cache_is_returned_only_when_asked_for():
    model = tiny.load()
    out = model(IDS[:, :5], use_cache=True)
    assert type(out.cache) is DynamicCache
    assert out.cache is out.past_key_values is out["cache"]
    FLASH.assert_close(model(IDS[:, 5:], past_key_values=out.cache).logits, tiny.oracle("llama")(IDS).logits[:, 5:])
    for name in ("past_key_values", "cache"):
        with pytest.raises(AttributeError, match="use_cache=True"):
            getattr(model(IDS), name)
