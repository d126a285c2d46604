"""`save_pretrained`."""

import os

import pytest
import torch

from fa_models.modeling_common.checkpoint import saving
from tests import tiny
from tests.checkpoint.folders import SINGLE, assert_same, edit_json, load, load_in_transformers


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


SAVED = {
    **{family: (family, {}) for family in tiny.FAMILIES},
    "longrope": ("phi3", tiny.LONGROPE),
    "ministral": (
        "ministral",
        {"head_dim": 16, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]},
    ),
}


@pytest.mark.parametrize("variant", SAVED)
def test_both_libraries_load_what_was_saved(tmp_path, variant):
    family, overrides = SAVED[variant]
    model = load(tiny.checkpoint(family, **overrides))
    model.generation_config.update(do_sample=True, top_k=7)
    for size in ("5GB", "100KB", "200KB", "5GB"):  # each replaces the files of the one before
        model.model.norm.weight.data += 0.1
        model.save_pretrained(tmp_path, max_shard_size=size)
        for loaded in (load(tmp_path), load_in_transformers(tmp_path)):
            assert_same(loaded, model)
            assert loaded.generation_config.top_k == 7
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", SINGLE}


def test_saving_records_the_model_as_it_now_is(folder):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"}, notes="mine")
    load(folder).bfloat16().save_pretrained(folder)
    model = load(folder)
    assert (model.dtype, model.config.notes, "auto_map" in model.config.to_dict()) == (torch.bfloat16, "mine", False)


@pytest.mark.parametrize(
    ("owner", "name", "failing_call"), [(saving, "save_file", 2), *((os, "replace", call) for call in (1, 3, 4, 7))]
)
def test_a_failure_part_way_leaves_what_was_there(folder, monkeypatch, owner, name, failing_call):
    model, before, real, calls = load(tiny.checkpoint("mistral")), contents(folder), getattr(owner, name), []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == failing_call:
            raise OSError("No space left on device")
        return real(*arguments)

    monkeypatch.setattr(owner, name, fail_once)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(folder, max_shard_size="100KB")
    assert contents(folder) == before
