"""A `TorchFunctionMode` sees, and may change, what the native kernels and a recorded step would compute unseen."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fa_models import Engine
from fa_models.modeling_common.kernels.cpu import ops
from fa_models.modeling_common.kernels.dispatch import kernels_for
from fa_models.modeling_common.layers import Linear
from tests import tiny
from tests.step.watching import tape_replays


class DroppingSigns(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.abs() if func is self.function else result


@pytest.mark.parametrize("function", [F.linear, F.silu, F.rms_norm, F.scaled_dot_product_attention])
@torch.no_grad()
def test_a_mode_changes_a_forward_as_it_changes_torchs_operators(function):
    model, reference, ids = tiny.load(), tiny.load(attn_implementation="sdpa"), torch.tensor([tiny.tokens(5)])
    with DroppingSigns(function):
        actual = model(ids).logits
        with torch.enable_grad():  # so no kernel takes it
            expected = reference(ids).logits
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual, model(ids).logits, atol=1e-3)


@torch.no_grad()
def test_a_mode_reaches_into_compiled_code():
    torch.manual_seed(0)
    layer, x = Linear(8, 4), torch.randn(2, 8)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    plain = compiled(x)
    with DroppingSigns(F.linear):
        changed = compiled(x)
    torch.testing.assert_close(changed, plain.abs())


def test_a_recorded_step_waits_for_as_long_as_a_mode_is_active():
    engine = Engine(tiny.load(), max_sequences=1, max_cache_len=32)
    engine.add(tiny.tokens(3), max_new_tokens=20, min_new_tokens=20)
    for _ in range(8):
        engine.step()
    with tape_replays() as replays:
        with DroppingSigns(F.silu):
            engine.step()
        assert not replays.called
        engine.step()
        assert replays.called


def test_a_default_device_keeps_the_kernels_and_the_recorded_step():
    model = tiny.load()
    with torch.device("cpu"), tape_replays() as replays:
        assert kernels_for(torch.ones(1)) is ops
        model.generate(torch.tensor([tiny.tokens(3)]), max_new_tokens=12, min_new_tokens=12)
    assert replays.called
