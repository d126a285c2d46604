"""Compares a loss and its gradients with transformers'."""

import copy

import torch

from fa_models import AutoModelForCausalLM
from tests import tiny

IDS = torch.tensor([tiny.tokens(12, seed) for seed in range(2)])


def both(family="llama", **overrides):
    """Our model and transformers', ready to train."""
    ours = AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family, **overrides))
    return ours.train(), copy.deepcopy(tiny.oracle(family, **overrides)).requires_grad_().train()


def gradients(model, **inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


def assert_same_gradients(ours, theirs, **inputs):
    torch.testing.assert_close(gradients(ours, **inputs), gradients(theirs, **inputs), atol=2e-5, rtol=1e-4)
