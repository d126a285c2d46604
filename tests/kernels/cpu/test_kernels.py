"""Each kernel against a float64 reference, over seeded random shapes, strides and thread counts."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fa_models.modeling_common.kernels.cpu import library, ops
from fa_models.modeling_common.layers import Linear

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        torch.set_num_threads(1 + seed % 3)
        yield random.Random(seed)


def draw(rng, dtype, *shape, scale=1.0):
    """Contiguous, or cut out of a larger tensor of NaN, or with its last two dimensions stored transposed."""
    values = (torch.randn(shape) * scale).to(dtype)
    layout = rng.choice(["dense", "dense", "cut", "cut", "transposed"])
    if layout == "cut":
        inside = torch.full([size + 3 for size in shape], torch.nan, dtype=dtype)[tuple(slice(1, -2) for _ in shape)]
        return inside.copy_(values)
    return values.mT.contiguous().mT if layout == "transposed" and len(shape) > 1 else values


def assert_rounded_once(actual, exact, atol=2e-5):
    """Half a unit in the last place of the result's dtype, plus float32's error in getting there."""
    torch.testing.assert_close(actual.double(), exact, rtol=0.501 * torch.finfo(actual.dtype).eps, atol=atol)


def test_linear(kernels, dtype):
    for rng in cases(40):
        tokens = rng.choice([0, 1, 1, 2, 3, 4, 7, 11, 16, 18, 19, 42, 43, 49, 100, 601])
        inputs = rng.choice([1, 7, 16, 33, 64, 193] + [400, 1030] * (tokens < 50))
        outputs = rng.choice([1, 2, 5, 31, 48, 97] + [530] * (tokens < 50))
        x, weight = draw(rng, dtype, 1, tokens, inputs), draw(rng, dtype, outputs, inputs, scale=inputs**-0.5)
        bias = rng.choice([None, draw(rng, dtype, outputs)])
        exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        assert_rounded_once(ops.linear(x, weight, bias), exact)


def test_a_token_has_the_same_product_alone_and_among_a_few(kernels, dtype):
    for rng in cases(3):
        x, weight = draw(rng, dtype, 16, 1030), draw(rng, dtype, 37, 1030)
        alone = torch.cat([ops.linear(token, weight, None) for token in x.split(1)])
        for count in range(2, 17):
            assert torch.equal(ops.linear(x[:count], weight, None), alone[:count])


@pytest.mark.parametrize("has_matrix_units", [False, True])
@pytest.mark.parametrize("tokens", [15, 16])
@torch.no_grad()
def test_only_matrix_units_take_large_bfloat16_products_from_the_kernel(monkeypatch, has_matrix_units, tokens, dtype):
    monkeypatch.setattr(library, "HAS_MATRIX_UNITS", has_matrix_units)
    monkeypatch.setattr(ops, "linear", kernel := mock.Mock(wraps=ops.linear))
    torch.manual_seed(0)
    layer, x = Linear(40, 9).to(dtype), torch.randn(tokens, 40).to(dtype)
    assert_rounded_once(layer(x), F.linear(x.double(), layer.weight.double()))
    assert kernel.called != (has_matrix_units and tokens == 16 and dtype is torch.bfloat16)


def test_rms_norm(kernels, dtype):
    for rng in cases(15):
        width, offset = rng.choice([1, 5, 16, 70, 576]), rng.choice([0.0, 1.0])
        x = draw(rng, dtype, 2, rng.choice([0, 1, 5]), width, scale=rng.choice([0, 1e-3, 1, 1e3]))
        weight = draw(rng, dtype, width)
        exact = x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (weight.double() + offset)
        assert_rounded_once(ops.rms_norm(x, weight, 1e-6, offset), exact)


def test_gate_and_add(kernels, dtype):
    for rng in cases(15):
        shape = rng.choice([0, 1, 1, 5]), rng.choice([1, 7, 64, 131])
        left, right = draw(rng, dtype, *shape, scale=rng.choice([1, 4, 200])), draw(rng, dtype, *shape)
        atol = 1e-6 * (1 + float(left.abs().max())) if left.numel() else 0
        assert_rounded_once(ops.gate(left, right, "silu"), F.silu(left.double()) * right, atol)
        assert_rounded_once(ops.gate(left, right, "gelu_tanh"), F.gelu(left.double(), approximate="tanh") * right, atol)
        assert torch.equal(ops.add(left, right), left + right)


def test_scale(kernels, dtype):
    for rng in cases(9):
        x, factor, wanted = draw(rng, dtype, rng.choice([0, 1, 5]), 37), rng.choice([1.0, 0.3]), rng.choice(DTYPES)
        torch.testing.assert_close(ops.scale(x, factor, wanted), (x.float() * factor).to(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("half", DTYPES[1:], ids=str)
def test_every_16_bit_value_loads_and_rounds_as_in_torch(kernels, half):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)[None]
    for other in (torch.zeros_like(values), values, values.roll(1), values.roll(1500)):
        torch.testing.assert_close(ops.add(values, other), values + other, rtol=0, atol=0, equal_nan=True)


def test_rotate(kernels, dtype):
    for rng in cases(15):
        head_dim = rng.choice([2, 10, 64, 96])
        half = rng.randint(1, head_dim // 2)
        x = draw(rng, dtype, 2, rng.randint(1, 4), rng.randint(1, 3), head_dim)
        angles = torch.randn(*x.shape[:2], 1, half)
        turned = torch.complex(x[..., :half].double(), x[..., half : 2 * half].double()) * (1j * angles.double()).exp()
        signed = torch.cat((-angles, angles), dim=-1)
        exact = torch.cat((turned.real, turned.imag, x[..., 2 * half :]), dim=-1)
        assert_rounded_once(ops.rotate(x, signed.cos(), signed.sin()), exact)


def test_store(kernels, dtype):
    for rng in cases(15):
        tokens, heads, head_dim = rng.randint(1, 5), rng.randint(1, 3), rng.choice([2, 10, 64])
        new = [draw(rng, dtype, 3, tokens, heads, head_dim) for _ in range(2)]
        slots = rng.choice([None, rng.sample(range(5), 3)])
        held = [torch.randn(5 if slots else 3, heads, 9, head_dim).to(dtype) for _ in range(2)]
        counts = rng.choice([[tokens] * 3, [rng.randint(0, tokens) for _ in range(3)]])
        ends = [rng.randint(count, 9) for count in counts]
        expected = [buffer.clone() for buffer in held]
        for buffer, source in zip(expected, new, strict=True):
            for row, (count, end) in enumerate(zip(counts, ends, strict=True)):
                buffer[slots[row] if slots else row, :, end - count : end] = source[row, tokens - count :].transpose(
                    0, 1
                )
        ops.store(
            *new, *held, lengths(*ends), slots and lengths(*slots), None if min(counts) == tokens else lengths(*counts)
        )
        assert torch.equal(torch.stack(held), torch.stack(expected))


def exact_attention(query, keys, values, ends, scale, window, cap):
    out, group = torch.zeros(query.shape, dtype=torch.float64), query.shape[2] // keys.shape[1]
    for row, end in enumerate(ends):
        for token, position in enumerate(range(end - query.shape[1], end)):
            if position >= 0:
                seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
                k, v = (x[row, :, seen].double().repeat_interleave(group, dim=0) for x in (keys, values))
                scores = torch.einsum("hd,hsd->hs", query[row, token].double(), k) * scale
                weights = (cap * (scores / cap).tanh() if cap else scores).softmax(-1)
                out[row, token] = torch.einsum("hs,hsd->hd", weights, v)
    return out


def test_attend(kernels, dtype):
    for rng in cases(50):
        batch, tokens = rng.randint(1, 3), rng.choice([1, 1, 1, 2, 5, 16, 17, 24, 67])
        kv_heads, group = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 7])
        head_dim, capacity = rng.choice([2, 10, 16, 40, 64, 96, 136, 256]), rng.choice([1, 9, 70, 200, 300])
        window, cap = rng.choice([0, 0, 1, 5, 66, 1000]), rng.choice([0.0, 0.0, 2.0, 50.0])
        ends = [rng.choice([0, capacity, rng.randint(1, capacity), rng.randint(1, capacity)]) for _ in range(batch)]
        query = draw(rng, dtype, batch, tokens, kv_heads * group, head_dim)
        keys, values = (draw(rng, dtype, batch, kv_heads, capacity, head_dim) for _ in range(2))
        for row, end in enumerate(ends):  # what no query sees must not be read
            for buffer in (keys, values):
                buffer[row, :, end:] = torch.nan
                buffer[row, :, : max(0, end - tokens + 1 - window) if window else 0] = torch.nan
        constants = 3 * head_dim**-0.5, window, cap
        exact = exact_attention(query, keys, values, ends, *constants)
        if slots := rng.choice([None, rng.sample(range(4), batch)]):
            spread = [x.new_full((4, *x.shape[1:]), torch.nan) for x in (keys, values)]
            keys, values = (
                x.index_copy(0, torch.tensor(slots), y) for x, y in zip(spread, (keys, values), strict=True)
            )
        assert_rounded_once(
            ops.attend(query, keys, values, lengths(*ends), slots and lengths(*slots), *constants), exact
        )


def test_a_token_attends_the_same_alone_and_among_a_few_tokens_and_rows(kernels):
    for rng in cases(12):
        tokens, kv_heads, group = rng.choice([2, 3, 7, 16]), rng.randint(1, 3), rng.choice([1, 3, 4])
        head_dim, end, dtype = rng.choice([10, 64, 96]), rng.choice([16, 130, 260]), rng.choice(DTYPES)
        query = draw(rng, dtype, 2, tokens, kv_heads * group, head_dim)
        keys, values = (draw(rng, dtype, 2, kv_heads, end, head_dim) for _ in range(2))
        constants = None, head_dim**-0.5, rng.choice([0, 0, 5, 130]), rng.choice([0.0, 2.0])
        together = ops.attend(query, keys, values, lengths(end, 16), *constants)
        for token, position in enumerate(range(end - tokens, end)):
            alone = ops.attend(query[:1, token, None], keys[:1], values[:1], lengths(position + 1), *constants)
            assert torch.equal(alone[0, 0], together[0, token])


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("cap", [0.0, 2.0])
def test_attention_passes_nan_on(kernels, tokens, cap):
    query, keys = torch.ones(1, tokens, 1, 8), torch.ones(1, 1, 80, 8)
    keys[0, 0, 5, 3] = torch.nan
    assert ops.attend(query, keys, torch.ones_like(keys), lengths(80), None, 1.0, 0, cap).isnan().all()


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


X, CACHE = torch.ones(1, 1, 2, 8), torch.ones(1, 2, 4, 8)
BAD_CALLS = {
    "weight's width": lambda: ops.linear(X, torch.ones(3, 7), None),
    "bias's length": lambda: ops.linear(X, torch.ones(3, 8), torch.ones(2)),
    "mixed dtypes": lambda: ops.linear(X, torch.ones(3, 8).half(), None),
    "float64": lambda: ops.rms_norm(X.double(), torch.ones(8).double(), 1e-6, 0.0),
    "norm's width": lambda: ops.rms_norm(X, torch.ones(7), 1e-6, 0.0),
    "meta device": lambda: ops.gate(X, X.to("meta"), "silu"),
    "cast to float64": lambda: ops.scale(X, 1.0, torch.float64),
    "broadcast": lambda: ops.add(X, torch.ones(8)),
    "wide table": lambda: ops.rotate(X, torch.ones(1, 1, 1, 10), torch.ones(1, 1, 1, 10)),
    "int64 lengths": lambda: ops.attend(X, CACHE, CACHE, torch.tensor([1]), None, 1.0, 0, 0.0),
    "too many lengths": lambda: ops.attend(X, CACHE, CACHE, lengths(1, 1), None, 1.0, 0, 0.0),
    "read past the end": lambda: ops.attend(X, CACHE, CACHE, lengths(5), None, 1.0, 0, 0.0),
    "write past the end": lambda: ops.store(X, X, CACHE, CACHE, lengths(5), None, lengths(1)),
    "write before the start": lambda: ops.store(X, X, CACHE, CACHE, lengths(0), None, None),
    "read another slot": lambda: ops.attend(X, CACHE, CACHE, lengths(1), lengths(1), 1.0, 0, 0.0),
    "write a negative slot": lambda: ops.store(X, X, CACHE, CACHE, lengths(1), lengths(-1), None),
}


@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError, match=r"can't take|outside the cache"):
        BAD_CALLS[call]()
