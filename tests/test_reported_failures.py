"""Five things that went wrong for users of transformers and llama.cpp."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import create_sliding_window_causal_mask

from fa_models import StaticCache
from tests import runners, tiny

on_flash = runners.only([runner for runner in runners.ALL if runner.implementation == runners.FLASH])


@on_flash
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batch_decodes_greedily_on_flash_with_a_static_cache(runner, family, side):
    model, rows = runner.load(family), [tiny.tokens(length, seed=length) for length in (1, 7, 3)]
    ids, mask = tiny.pad(rows, side, device=runner.device)
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(ids, attention_mask=mask, cache_implementation="static", **options)
    assert type(out.past_key_values) is StaticCache
    for i, row in enumerate(rows):
        new = out.sequences[i, 7:].tolist()
        alone = tiny.reference(family, row + new[:-1])[-9:]
        runner.assert_close(torch.stack(out.logits)[:, i], alone)
        assert runner.dtype != torch.float32 or new == alone.argmax(-1).tolist()


@on_flash
@pytest.mark.parametrize("prompt_length", [3, 9], ids=["within the window", "past the window"])
@pytest.mark.parametrize("made_for", ["sdpa", "eager", "4.x"])
def test_mistral_on_flash_takes_the_4d_mask_of_a_static_cache(runner, prompt_length, made_for):
    model = runner.load("mistral")
    oracle = type(tiny.oracle("mistral")).from_pretrained(
        tiny.checkpoint("mistral"), attn_implementation="sdpa" if made_for == "sdpa" else "eager"
    )
    rows = [tiny.tokens(prompt_length + 5), tiny.tokens(prompt_length + 3, seed=1)]
    ids, mask = tiny.pad(rows, "left")
    cache, their_cache = runner.cache(model, batch=2), transformers.StaticCache(oracle.config, max_cache_len=32)

    logits, end = [], 0
    for piece in ids.split([prompt_length, 1, 1, 1, 1, 1], dim=1):
        start, end = end, end + piece.shape[1]
        if made_for == "4.x":  # additive, and as wide as the whole cache
            age = torch.arange(start, end)[:, None] - torch.arange(32)
            seen = (
                (age >= 0)
                & (age < tiny.WINDOW)
                & torch.nn.functional.pad(mask, (0, 32 - mask.shape[1])).bool()[:, None, None]
            )
            mask_4d = torch.where(seen, 0, torch.finfo(torch.float32).min)
        else:
            embeddings = oracle.model.embed_tokens(piece)
            mask_4d = create_sliding_window_causal_mask(oracle.config, embeddings, mask[:, :end], their_cache)
            with torch.no_grad():
                oracle(piece, mask[:, :end], None, their_cache)
        assert mask_4d.dim() == 4
        logits.append(model(piece.to(runner.device), mask_4d.to(runner.device), past_key_values=cache).logits)
    for i, row in enumerate(rows):
        runner.assert_close(torch.cat(logits, dim=1)[i, -len(row) :], tiny.reference("mistral", row))


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        inputs = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        if isinstance(out, torch.Tensor) and out.untyped_storage().data_ptr() not in inputs:
            self.elements = max(self.elements, out.numel())
        return out


def test_decoding_reads_the_cache_in_place_through_flash_attn_with_kvcache(family, monkeypatch):
    runner, tokens = runners.DOUBLED[0], tiny.tokens(41)
    with runner.active():
        import flash_attn

        model, kernel, calls = runner.load(family), flash_attn.flash_attn_with_kvcache, []
        cache = runner.cache(model, length=64)
        model(runner.tensor([tokens[:40]]), past_key_values=cache)

        def unwatched_kernel(query, keys, values, **options):
            calls.append((keys.data_ptr(), values.data_ptr(), keys.shape[1], options["cache_seqlens"].tolist()))
            with torch.utils._python_dispatch._disable_current_modes():
                return kernel(query, keys, values, **options)

        monkeypatch.setattr(flash_attn, "flash_attn_with_kvcache", unwatched_kernel)
        with LargestAllocation() as largest:
            logits = model(runner.tensor([tokens[40:]]), past_key_values=cache).logits

    assert calls == [(layer.keys.data_ptr(), layer.values.data_ptr(), 64, [41]) for layer in cache.layers]
    assert 0 < largest.elements < cache.layers[0].keys[:, :, :8].numel()  # not even eight tokens' keys were copied
    runner.assert_close(logits[0], tiny.reference(family, tokens)[40:])


class OwnsItsCache(torch.nn.Module):
    def __init__(self, model, max_batch_size, max_cache_len):
        super().__init__()
        self.model = model
        self.cache = StaticCache(
            config=model.config,
            max_batch_size=max_batch_size,
            max_cache_len=max_cache_len,
            device=model.device,
            dtype=model.dtype,
        )

    def forward(self, input_ids, cache_position):
        return self.model.forward(
            input_ids=input_ids,
            use_cache=True,
            return_dict=True,
            past_key_values=self.cache,
            cache_position=cache_position,
        ).logits


@pytest.mark.parametrize(
    ("positions", "warnings"),
    [(lambda i: (i, i + 1), 0), (lambda i: (0, i), 1), (lambda i: (0, i + 1), 1), (lambda i: (i + 1, i + 2), 0)],
    ids=["one a token", "arange(0, i)", "arange(0, i + 1)", "one too far"],
)
def test_phi3_in_a_module_that_owns_a_static_cache(runner, positions, warnings, recwarn):
    wrapper, tokens = OwnsItsCache(runner.load("phi3").requires_grad_(), 1, 12), tiny.tokens(12)
    logits = [
        wrapper(runner.tensor([[token]]), torch.arange(*positions(i), device=runner.device))
        for i, token in enumerate(tokens)
    ]
    runner.assert_close(torch.cat(logits, dim=1)[0], tiny.reference("phi3", tokens))
    assert not any(tensor.requires_grad for tensor in (*logits, *wrapper.cache.buffers()))
    assert sum("cache_position" in str(warning.message) for warning in recwarn) == warnings


@on_flash
def test_gemma2_keeps_flash_attention_and_its_soft_cap_past_the_window(runner, monkeypatch):
    model, prompt = runner.load("gemma2"), tiny.tokens(3 * tiny.WINDOW)
    for fallback in ("eager.attend_masked", "sdpa._attend_block"):
        monkeypatch.setattr(f"fa_models.modeling_common.backends.{fallback}", None)
    out = model.generate(runner.tensor([prompt]), max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
    assert "flash" in model.attention_kernel
    tokens, logits = out.sequences[0, :-1].tolist(), torch.cat(out.logits)
    runner.assert_close(logits, tiny.reference("gemma2", tokens)[-8:])
    with pytest.raises(AssertionError):
        runner.assert_close(logits, tiny.reference("gemma2", tokens, attn_logit_softcapping=None)[-8:])
