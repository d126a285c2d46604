"""`quantize=`, and the stored format of a quantised model."""

import json
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fa_models
from fa_models.modeling_common.weights import QuantizedWeight
from tests import tiny
from tests.checkpoint.folders import EMBEDDING, HEAD, IDS, NORM, SINGLE, edit_json, edit_tensors, load

WIDE = {"intermediate_size": 96}  # a multiple of a block's 32 weights
QUERY = "model.layers.0.self_attn.q_proj.weight"


def formats_of(model):
    weights = model.named_parameters(remove_duplicate=False)
    return {name: weight.format.name for name, weight in weights if isinstance(weight, QuantizedWeight)}


@pytest.fixture
def saved(tmp_path):
    load(tiny.checkpoint("llama", **WIDE), quantize="q4_0").save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
def test_quantize_rounds_as_the_gguf_package_does(family, quantize):
    from tests.gguf_files import rounded

    model = load(tiny.checkpoint(family, **WIDE), quantize=quantize)
    for name, expected in tiny.oracle(family, **WIDE).state_dict().items():
        kind = "q8_0" if name in (EMBEDDING, HEAD) else quantize
        assert formats_of(model).get(name) == (kind if expected.dim() == 2 else None)
        assert torch.equal(model.get_parameter(name) + 0, rounded(expected, kind.upper())), name
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "gemma2")


def test_a_width_that_blocks_cannot_fill_stays_in_floats():
    with pytest.warns(UserWarning, match=r"multiple of 32.*layers\.0\.mlp\.down_proj.*layers\.1\.mlp\.down_proj"):
        model = load(tiny.checkpoint("llama"), quantize="q8_0")
    assert len(formats_of(model)) == 14
    assert torch.equal(
        model.model.layers[0].mlp.down_proj.weight, tiny.oracle("llama").model.layers[0].mlp.down_proj.weight
    )


@pytest.mark.filterwarnings("error")
def test_a_tied_head_that_is_stored_too_is_held_once(tmp_path):
    load(tiny.checkpoint("gemma2", **WIDE)).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()})
    model = load(tmp_path, quantize="q4_0")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_what_cannot_be_quantised_is_refused(saved):
    with pytest.raises(ValueError, match=r"'q8_0' or 'q4_0', not 'q4_K'.*GGUF"):
        load(saved, quantize="q4_K")
    with pytest.raises(ValueError, match="quantised already"):
        load(saved, quantize="q8_0")


def test_export_refuses_a_quantised_model(saved):
    with pytest.raises(ValueError, match="quantised model can't be exported"):
        fa_models.export(load(saved), max_cache_len=8)


@pytest.mark.parametrize(("family", "max_shard_size"), [("llama", "20KB"), ("gemma2", "5GB")])
def test_a_saved_model_loads_as_it_was(family, max_shard_size, tmp_path):
    model = load(tiny.checkpoint(family, **WIDE), quantize="q4_0", dtype="bfloat16")
    model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    again = load(tmp_path)
    assert (formats_of(again), again.dtype) == (formats_of(model), torch.bfloat16)
    assert again.get_memory_footprint() == model.get_memory_footprint()
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    sizes = [path.stat().st_size for path in tmp_path.glob("*.safetensors")]
    assert sum(sizes) < 1.1 * model.get_memory_footprint()
    assert len(sizes) == {"llama": 3, "gemma2": 1}[family]


def test_version_1_is_written_as_documented(saved):
    assert json.loads((saved / "config.json").read_text())["quantization_config"] == {
        "quant_method": "fa_models",
        "version": 1,
    }
    with safe_open(saved / SINGLE, "pt") as file:
        assert (file.metadata()[QUERY], file.metadata()[HEAD], file.metadata().get(NORM)) == ("q4_0", "q8_0", None)
        blocks = file.get_tensor(HEAD)
    assert (blocks.dtype, blocks.shape) == (torch.uint8, (128, 2 * 34))
    scale, *steps = struct.unpack("<e32b", bytes(blocks[17, 34:].tolist()))
    expected = tiny.oracle("llama", **WIDE).lm_head.weight[17, 32:]
    torch.testing.assert_close(scale * torch.tensor(steps), expected, atol=0.6 * scale, rtol=0)


def store_query(folder, blocks, format_name):
    """Writes a checkpoint by hand, in which only one matrix is quantised."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    save_file(tensors | {QUERY: blocks}, folder / SINGLE, {"format": "pt", QUERY: format_name})
    edit_json(folder / "config.json", quantization_config={"quant_method": "fa_models", "version": 1})


def test_version_1_is_read_as_documented(folder):
    rows = [struct.pack("<e32be32b", 0.5, *range(row, row + 32), -2.0, *range(-32, 0)) for row in range(64)]
    store_query(folder, torch.tensor([list(row) for row in rows], dtype=torch.uint8), "q8_0")
    expected = [[0.5 * step for step in range(row, row + 32)] + list(range(64, 0, -2)) for row in range(64)]
    assert load(folder).get_parameter(QUERY).dequantize().tolist() == expected


@pytest.mark.parametrize(
    ("shape", "format_name", "cause"),
    [
        ((64, 68), "q3_9", "unknown format 'q3_9'"),
        ((64, 67), "q8_0", "not rows of q8_0 blocks"),
        ((64 * 68,), "q8_0", "not rows of q8_0 blocks"),
        ((64, 34), "q8_0", r"wrong shape.*stored as \(64, 32\)"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(shape, format_name, cause, folder):
    store_query(folder, torch.zeros(shape, dtype=torch.uint8), format_name)
    with pytest.raises(ValueError, match=cause):
        load(folder)


def test_a_later_version_is_refused(saved):
    edit_json(saved / "config.json", quantization_config={"quant_method": "fa_models", "version": 2})
    with pytest.raises(ValueError, match=r"'version': 2.*Upgrade"):
        load(saved)
