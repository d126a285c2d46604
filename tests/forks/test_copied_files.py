"""A copied model file gets every fast path while it is declared replayable, and stays right when it isn't."""

import contextlib
import copy
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import fa_models
from fa_models import AutoConfig, AutoModelForCausalLM, Engine, LlamaForCausalLM
from tests import runners, tiny
from tests.doubles import cuda_graph as graph_double
from tests.step import watching

FLASH = runners.CPU[0]
ROWS = [tiny.tokens(7), tiny.tokens(3, seed=1)]
IDS, MASK = tiny.pad(ROWS, "left")
CALL = {"input_ids": IDS, "attention_mask": MASK, "max_new_tokens": 6}
MLP_LINE = "        return self.down_proj("


def load(module, family="llama", **options):
    return getattr(module, type(tiny.oracle(family)).__name__).from_pretrained(tiny.checkpoint(family), **options)


def assert_right(model, family="llama"):
    expected = tiny.oracle(family).generate(**CALL)
    assert torch.equal(model.generate(**CALL), expected)
    outputs = model.generate_batch(ROWS, max_new_tokens=6)
    assert [output.generated_tokens for output in outputs.values()] == expected[:, 7:].tolist()


@pytest.mark.filterwarnings("error")
def test_a_copy_is_packed_and_replayed_in_generate_and_the_engine(fork, family, monkeypatch):
    model, shapes = load(fork(family), family), []
    run_step = type(model).run_step
    monkeypatch.setattr(model, "run_step", lambda x, chunk: shapes.append(x.shape[:2]) or run_step(model, x, chunk))
    with watching.tape_replays() as replays:
        assert_right(model, family)
    assert shapes == [(1, 10), (2, 1), (2, 1)] * 2 and replays.call_count == 2 * 3


def test_without_the_line_it_is_right_and_one_warning_says_why(fork):
    model = load(fork("llama", ("\nreplayable(", "\n# (")))
    with watching.tape_replays() as replays, pytest.warns(UserWarning, match="LlamaMLP.*replayable") as caught:
        assert_right(model)
    assert len(caught) == 1 and not replays.called


def test_a_subclass_is_covered_unless_it_overrides_a_method(fork):
    module = fork("llama")

    class Renamed(module.LlamaMLP):
        def describe(self):
            return "an MLP"

    class Counting(module.LlamaMLP):
        calls = 0

        def forward(self, hidden):
            self.calls += 1
            return super().forward(hidden)

    model = load(module)
    mlp = model.model.layers[0].mlp
    mlp.__class__ = Renamed
    with watching.tape_replays() as replays:
        model.generate(**CALL)
    mlp.__class__ = Counting
    with pytest.warns(UserWarning, match="Counting") as caught:
        model.generate(**CALL)
    assert caught[0].filename == __file__
    assert replays.called and mlp.calls == 6


def test_an_overridden_forward_is_called_at_every_step_even_if_it_is_declared():
    class Flipped(LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits.flip(-1)
            return output

    fa_models.replayable(Flipped)
    model, expected = Flipped.from_pretrained(tiny.checkpoint("llama")), tiny.load()
    expected.lm_head.weight.data = expected.lm_head.weight.data.flip(0)
    assert torch.equal(model.generate(**CALL), expected.generate(**CALL))
    with pytest.raises(ValueError, match="overridden forward"):
        Engine(model)


def test_a_function_that_is_replaced_after_the_declaration_runs_at_every_step(fork):
    module, calls = fork("llama"), []
    attend, module.attend = module.attend, lambda *arguments: calls.append(1) or attend(*arguments)
    with pytest.warns(UserWarning, match=r"changed after that: my_model\.LlamaAttention"):
        load(module).generate(**CALL)
    assert len(calls) == 2 * 6


@pytest.mark.parametrize("way", ["tape", "graph"])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("hidden = hidden if hidden.sum() < 1e9 else 0", "reads a tensor's values"),
        ("hidden = hidden if hidden.tolist() else 0", "reads a tensor's values in tolist"),
        ("hidden = hidden if hidden.numpy().any() else 0", "reads a tensor's values in numpy"),
        ("hidden = hidden[hidden == hidden].view_as(hidden)", "reads a tensor's values"),
        ("hidden = hidden + 0 * hidden.clone().normal_()", "draws random numbers"),
    ],
)
def test_what_can_be_detected_steps_aside_in_spite_of_the_line(fork, line, reason, way):
    module = fork("llama", (MLP_LINE, f"        {line}\n{MLP_LINE}"))
    model = load(module, attn_implementation="sdpa" if way == "graph" else None)
    with (
        graph_double.installed() if way == "graph" else contextlib.nullcontext() as log,
        watching.tape_replays() as replays,
        pytest.warns(UserWarning, match=reason) as caught,
    ):
        for _ in range(2):
            assert torch.equal(model.generate(**CALL), tiny.oracle("llama").generate(**CALL))
    assert len(caught) == 1 and not replays.called and not (log and log.captures)


def test_torchs_own_layers_need_no_declaration_and_are_initialised(fork):
    module = fork("llama", ("self.norm = RMSNorm(", "self.norm = nn.LayerNorm("))
    model = module.LlamaForCausalLM.from_config(module.LlamaConfig.from_pretrained(tiny.checkpoint("llama")))
    assert type(model.model.norm) is nn.LayerNorm and model.model.norm.weight.eq(1).all()
    with watching.tape_replays() as replays, warnings.catch_warnings():
        warnings.simplefilter("error")
        out = model.generate(IDS[:1], max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
    FLASH.assert_close(torch.cat(out.logits), model(out.sequences).logits[0, 6:-1])
    assert replays.called


# ---- Registering ----


def test_a_fork_takes_over_a_built_in_family_only_when_asked(fork):
    module, folder = fork("llama"), tiny.checkpoint("llama")
    with pytest.raises(ValueError, match=r"'llama' is already registered.*exist_ok"):
        AutoConfig.register("llama", module.LlamaConfig)
    AutoConfig.register("llama", module.LlamaConfig, exist_ok=True)
    with pytest.raises(ValueError, match=r"AutoModelForCausalLM\.register"):
        AutoModelForCausalLM.from_pretrained(folder)
    AutoModelForCausalLM.register(module.LlamaConfig, module.LlamaForCausalLM)
    assert type(AutoModelForCausalLM.from_pretrained(folder)) is module.LlamaForCausalLM
    assert type(AutoModelForCausalLM.from_config(fa_models.LlamaConfig.from_pretrained(folder))) is LlamaForCausalLM


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (lambda: AutoConfig.register("other", fa_models.LlamaConfig), "model_type 'llama', not 'other'"),
        (lambda: AutoConfig.register("llama", type(tiny.oracle("llama").config)), "subclass of fa_models' ModelConfig"),
        (lambda: AutoModelForCausalLM.register(fa_models.Phi3Config, LlamaForCausalLM), "config_class"),
        (lambda: AutoModelForCausalLM.register(fa_models.LlamaConfig, nn.Linear), "subclass of fa_models' CausalLM"),
    ],
)
def test_a_bad_registration_is_named(register, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        register()


# ---- Layers and attention that were changed ----


def cached_calls(model):
    return (
        lambda: model(IDS, use_cache=True),
        lambda: model.generate(**CALL),
        lambda: model.generate_batch(ROWS),
        lambda: fa_models.export(model, 8),
    )


@pytest.mark.parametrize("place", ["copied", "shared", "past the end"])
def test_a_layer_without_a_place_of_its_own_is_refused_with_a_cache(place):
    model = tiny.load()
    layer = model.model.layers[1] if place == "shared" else copy.deepcopy(model.model.layers[1])
    if place == "past the end":
        layer.self_attn.spec = dataclasses.replace(layer.self_attn.spec, layer=2)
    model.model.layers.append(layer)
    assert model(IDS).logits.isfinite().all()
    for call in cached_calls(model):
        with pytest.raises(ValueError, match=r"place \d in the cache.*num_hidden_layers"):
            call()


@pytest.mark.parametrize("change", [lambda layers: layers.pop(0), lambda layers: layers.append(layers.pop(0))])
def test_layers_may_be_dropped_or_reordered(change):
    model = tiny.load("gemma2")
    change(model.model.layers)
    out = model.generate(IDS[:1], max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
    FLASH.assert_close(torch.cat(out.logits), model(out.sequences).logits[0, 6:-1])


@pytest.mark.filterwarnings("ignore:Decoding is slower")
@pytest.mark.parametrize("layers", [{0}, {1}, {0, 1}])
def test_attention_that_skips_the_cache_is_refused(fork, layers):
    module = fork("llama")
    attend, module.attend = module.attend, lambda q, *rest: q if rest[-1].layer in layers else attend(q, *rest)
    model = load(module)
    assert model(IDS).logits.isfinite().all()
    for call in cached_calls(model):
        with pytest.raises(ValueError, match=r"without calling.*formula"):
            call()


def test_a_hook_may_rotate_after_attention():
    model = tiny.load()
    attention = model.model.layers[0].self_attn
    attention.register_forward_hook(lambda _, inputs, out: inputs[1].rotate(out.unflatten(2, (4, 16))) is None or None)
    assert_right(model)


def test_a_formula_is_never_replayed_whatever_its_spec_is_called(fork):
    model, formula = load(fork("llama", ("self.spec", "self.constants"))), mock.Mock(wraps=sigmoid_attention)
    attention = model.model.layers[0].self_attn
    attention.constants = dataclasses.replace(attention.constants, formula=formula)
    model.generate(**CALL)
    assert formula.call_count == 6


def sigmoid_attention(query, keys, values, visible, spec):
    keys, values = (x.repeat_interleave(query.shape[2] // x.shape[1], dim=1) for x in (keys, values))
    weights = (query.transpose(1, 2) @ keys.mT * spec.scale).sigmoid() * visible
    return (weights @ values).transpose(1, 2)


def test_a_formula_replaces_attention_everywhere():
    model, tokens = tiny.load("mistral"), tiny.tokens(9)
    for layer in model.model.layers:
        layer.self_attn.spec = dataclasses.replace(layer.self_attn.spec, formula=sigmoid_attention)
    expected = model(torch.tensor([tokens])).logits[0]
    assert (expected - tiny.reference("mistral", tokens)).abs().max() > 0.1

    out = model.generate(**CALL, return_dict_in_generate=True, output_logits=True)
    for row, new, logits in zip(ROWS, out.sequences[:, 7:].tolist(), torch.stack(out.logits, 1), strict=True):
        FLASH.assert_close(logits, model(torch.tensor([row + new[:-1]])).logits[0, -6:])
    outputs = model.generate_batch(ROWS, max_new_tokens=6)
    assert [output.generated_tokens for output in outputs.values()] == out.sequences[:, 7:].tolist()
    program = fa_models.export(model, 16).module()
    program(torch.tensor([tokens[:6]]), torch.arange(6))
    FLASH.assert_close(program(torch.tensor([tokens[6:]]), torch.arange(6, 9))[0, 0], expected[-1])
