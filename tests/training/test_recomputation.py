"""Gradient checkpointing keeps less, and changes no gradient."""

import pytest
import torch

from tests.integrations.checks import assert_generates_as
from tests.step import watching
from tests.training.checks import IDS, assert_same_gradients, both, gradients


def layer_calls(model):
    calls = []
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    gradients(model, input_ids=IDS, labels=IDS)
    return calls


@pytest.mark.parametrize("options", [None, {"use_reentrant": True}])
def test_the_gradients_are_the_same_under_frozen_embeddings(family, options):
    ours, theirs = both(family)
    for model in (ours, theirs):
        model.get_input_embeddings().requires_grad_(False)
    ours.gradient_checkpointing_enable(options)
    assert_same_gradients(ours, theirs, input_ids=IDS, labels=IDS)


@pytest.mark.parametrize(
    ("options", "calls"), [({}, [0, 1, 1, 0]), ({"every_n_layers": 2}, [0, 1, 0]), ({"offload": True}, [0, 1, 1, 0])]
)
def test_layers_are_computed_again_until_it_is_turned_off(options, calls):
    model, _ = both()
    model.activation_checkpointing_enable(**options)
    assert model.is_gradient_checkpointing and layer_calls(model) == calls
    assert layer_calls(model.eval()) == [0, 1]
    model.train().gradient_checkpointing_disable()
    assert not model.is_activation_checkpointing and layer_calls(model) == [0, 1]


def test_generate_is_still_replayed():
    model, theirs = both()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    gradients(model, input_ids=IDS, labels=IDS)
    with watching.tape_replays() as replays:
        assert_generates_as(model, theirs)
    assert replays.called


def test_a_frozen_model_gives_gradients_to_its_inputs_when_asked():
    model = both()[0].requires_grad_(False)
    model.enable_input_require_grads()
    out = model(IDS, labels=IDS, output_hidden_states=True)
    assert torch.autograd.grad(out.loss, out.hidden_states[0])[0].any()
    model.disable_input_require_grads()
    assert not model(IDS).logits.requires_grad


def test_use_cache_gives_way_to_it():
    ours, theirs = both()
    for model in (ours, theirs):
        model.gradient_checkpointing_enable()
    assert_same_gradients(ours, theirs, input_ids=IDS, labels=IDS, use_cache=True)
    assert ours.eval()(IDS, use_cache=True).past_key_values.get_seq_length() == IDS.shape[1]
