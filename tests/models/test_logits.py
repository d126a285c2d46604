"""One answer: every family on every backend gives transformers' eager, no-cache, single-row logits."""

import pytest
import torch

from fa_models import AutoModelForCausalLM
from tests import runners, tiny

ROWS = [tiny.tokens(length, seed=length) for length in (2, 5, 11)]


def test_without_a_cache(runner, family):
    tokens = tiny.tokens(21)
    runner.assert_close(runner.load(family)(runner.tensor([tokens])).logits[0], tiny.reference(family, tokens))


def test_any_split_of_the_prompt_then_decoding_past_the_window(runner, family):
    model, tokens = runner.load(family), tiny.tokens(21)
    for split in ([13], [1] * 13, [3, 3, 3, 4], [4, 4, 5], [2, 9, 2]):
        cache = runner.cache(model, length=21 if split == [13] else 64)
        pieces = runner.tensor([tokens]).split([*split, *[1] * 8], dim=1)
        logits = torch.cat([model(piece, past_key_values=cache).logits[0] for piece in pieces])
        runner.assert_close(logits, tiny.reference(family, tokens))
        assert cache.get_seq_length() == 21


@pytest.mark.parametrize("side", ["left", "right", "holes"])
def test_any_padding(runner, family, side):
    model = runner.load(family)
    ids, mask = tiny.pad(ROWS, side, pad_id=-1, device=runner.device)
    steps = runner.tensor([tiny.tokens(6, seed) for seed in range(3)])
    outputs = [model(ids, attention_mask=mask).logits]
    for size in (ids.shape[1], 3):  # small chunks leave some rows with nothing but padding
        cache = runner.cache(model, batch=4)
        chunks = [(ids[:, i : i + size], mask[:, : i + size]) for i in range(0, ids.shape[1], size)]
        chunks += [(step, None) for step in steps.split(1, dim=1)]
        outputs.append(torch.cat([model(*chunk, past_key_values=cache).logits for chunk in chunks], dim=1))

    seen = torch.cat((mask, torch.ones_like(steps)), dim=1).cumsum(1).cpu()
    for logits in outputs:
        assert logits.isfinite().all()
        for i, row in enumerate(ROWS):
            counts = seen[i, : logits.shape[1]]  # padding carries the last real token's logits
            expected = tiny.reference(family, row + steps[i].tolist())
            runner.assert_close(logits[i].cpu()[counts > 0], expected[counts[counts > 0] - 1])


def rope(kind, **parameters):
    return {"rope_scaling": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "no grouping": ("llama", {"num_key_value_heads": 4}),
    "one KV head": ("llama", {"num_key_value_heads": 1}),
    "explicit head_dim": ("mistral", {"hidden_size": 80, "head_dim": 24}),
    "no window": ("mistral", {"sliding_window": None}),
    "window of one": ("mistral", {"sliding_window": 1}),
    "idle window": ("phi3", {"sliding_window": 262144}),
    "odd window": ("phi3", {"sliding_window": 7}),
    "ministral": (
        "ministral",
        {"head_dim": 16, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "gemma layer_types": ("gemma2", {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True}),
    "gemma without caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "partial rotary": ("phi3", {"partial_rotary_factor": 0.75}),
    "exact gelu": ("llama", {"hidden_act": "gelu"}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "dynamic": ("llama", rope("dynamic", factor=4.0)),
    "llama3": (
        "llama",
        rope("llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "yarn": ("mistral", rope("yarn", factor=4.0, original_max_position_embeddings=32)),
    "yarn options": (
        "llama",
        rope("yarn", factor=4.0, beta_fast=8, beta_slow=2, mscale=2.0, mscale_all_dim=0.5, truncate=False),
    ),
    "longrope": (
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            **rope("longrope", short_factor=[1.5, 2, 2, 3, 3, 4], long_factor=[9] * 6),
        },
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@runners.only([*runners.CPU, runners.DOUBLED[0], runners.INTERPRETED, *runners.GPU])
def test_architecture_variants(runner, variant):
    family, overrides = VARIANTS[variant]
    if runner.why_not(family) and overrides.get("attn_logit_softcapping", "the family's") is not None:
        pytest.skip(runner.why_not(family))
    model, tokens = runner.load(family, **overrides), tiny.tokens(20)
    cache = runner.cache(model)
    pieces = runner.tensor([tokens]).split([17, 1, 1, 1], dim=1)
    logits = torch.cat([model(piece, past_key_values=cache).logits[0] for piece in pieces])
    runner.assert_close(logits, tiny.reference(family, tokens, **overrides))


def test_phi3_obeys_layer_types():
    def logits(**overrides):
        model = AutoModelForCausalLM.from_pretrained(tiny.checkpoint("phi3"), **overrides)
        return model(torch.tensor([tiny.tokens(12)])).logits[0]

    unwindowed = tiny.reference("phi3", tiny.tokens(12), sliding_window=None)
    torch.testing.assert_close(logits(layer_types=["full_attention"] * 2), unwindowed, atol=1e-4, rtol=0)
    mixed = logits(layer_types=["full_attention", "sliding_attention"])
    assert min((mixed - unwindowed).abs().max(), (mixed - logits()).abs().max()) > 0.1


@pytest.mark.parametrize(
    ("family", "dropped"),
    [
        ("mistral", {"sliding_window": tiny.WINDOW + 1}),
        ("phi3", {"sliding_window": None}),
        ("gemma2", {"sliding_window": None}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
    ],
)
def test_the_checkpoints_would_show_a_dropped_feature(family, dropped):
    model, tokens = AutoModelForCausalLM.from_pretrained(tiny.checkpoint(family), **dropped), tiny.tokens(21)
    expected = tiny.reference(family, tokens)
    assert (model(torch.tensor([tokens])).logits[0] - expected).norm() > runners.HALF_TOLERANCE[
        torch.bfloat16
    ] * expected.norm()


@runners.only(runners.CPU)
def test_long_prompts_cross_tiles_and_blocks(runner, family, monkeypatch):
    monkeypatch.setattr("fa_models.modeling_common.backends.sdpa.CPU_BLOCK_ELEMENTS", 2**14)
    overrides = {} if family == "llama" else {"sliding_window": 70}
    model, rows = runner.load(family, **overrides), [tiny.tokens(200), tiny.tokens(131, seed=1)]
    ids, mask = tiny.pad(rows, "left")
    cache = runner.cache(model, batch=2, length=200)
    chunks = zip(ids.split([90, 109, 1], dim=1), mask.split([90, 109, 1], dim=1), strict=True)
    logits = torch.cat([model(*chunk, past_key_values=cache).logits for chunk in chunks], dim=1)
    for i, row in enumerate(rows):
        runner.assert_close(logits[i, -len(row) :], tiny.reference(family, row, **overrides))


@runners.only([*runners.CPU, runners.DOUBLED[0]])
def test_loss_and_gradients(runner, family):
    model = runner.load(family).requires_grad_()
    oracle = type(tiny.oracle(family)).from_pretrained(tiny.checkpoint(family), attn_implementation="eager")
    ids, mask = tiny.pad(ROWS, "right")
    losses = [m(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss for m in (model, oracle)]
    runner.assert_close(*losses)
    sum(losses).backward()
    for name, weight in oracle.named_parameters():
        runner.assert_close(model.get_parameter(name).grad, weight.grad)


@runners.only(runners.CPU[2:])
def test_hidden_states_and_attention_weights(runner, family):
    model, (ids, mask) = runner.load(family), tiny.pad(ROWS, "holes")
    wanted = {"output_hidden_states": True, "output_attentions": True}
    whole = model(ids, attention_mask=mask, **wanted)
    cache = model(ids[:, :6], attention_mask=mask[:, :6], use_cache=True).past_key_values
    rest = model(ids[:, 6:], attention_mask=mask, past_key_values=cache, **wanted)
    for i, row in enumerate(ROWS):
        expected, real = tiny.oracle(family)(torch.tensor([row]), **wanted), mask[i].bool()
        for ours, theirs in zip(whole.hidden_states, expected.hidden_states, strict=True):
            runner.assert_close(ours[i, real], theirs[0])
        for ours, theirs in zip(whole.attentions, expected.attentions, strict=True):
            runner.assert_close(ours[i][:, real][:, :, real], theirs[0])
    for ours, uncached in zip(rest.attentions, whole.attentions, strict=True):
        runner.assert_close(ours, uncached[:, :, 6:])


@runners.only(runners.CPU[:1])
def test_embeddings_positions_and_kept_logits(runner, family):
    model, ids = runner.load(family), torch.tensor([tiny.tokens(4)])
    positions = torch.tensor([[3, 4, 9, 10]])
    expected = tiny.oracle(family)(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids), "position_ids": positions}
    runner.assert_close(model(**inputs).logits, expected)
    runner.assert_close(model(**inputs, logits_to_keep=2).logits, expected[:, 2:])
    runner.assert_close(model(**inputs, logits_to_keep=torch.tensor([0, 2])).logits, expected[:, [0, 2]])
