"""`save_pretrained`."""

import os
import shutil
import threading
from functools import partial

import pytest
import torch
import transformers

from fa_models import AutoTokenizer
from fa_models.modeling_common.checkpoint import weights
from tests import tiny
from tests.checkpoint.folders import SINGLE, assert_same, edit_json, load, load_in_transformers
from tests.disk import TOO_LARGE, disk_full_after
from tests.text import vocabularies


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


def test_a_full_disk_is_named_and_leaves_what_was_there(folder):
    model, before = load(tiny.checkpoint("mistral")), contents(folder)
    with disk_full_after(50_000), pytest.raises(OSError, match=f"{TOO_LARGE}.*{folder.name}"):
        model.save_pretrained(folder)
    assert contents(folder) == before


def states_during(save, folder, monkeypatch):
    """A copy of each distinct state in which a kill would leave the folder's own files."""
    states = []

    def copy_after(real):
        def call(*arguments, **options):
            real(*arguments, **options)
            states.append(shutil.copytree(folder, folder.with_name(f"state{len(states)}"), symlinks=True))

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_after(os.replace))
        save(folder)
    return states


@pytest.mark.parametrize(("old_size", "new_size"), [("5GB", "200KB"), ("200KB", "5GB")])
def test_both_libraries_load_a_killed_save(tmp_path, monkeypatch, old_size, new_size):
    old, new = load(tiny.checkpoint("llama")), load(tiny.checkpoint("mistral"))
    old.save_pretrained(tmp_path / "model", max_shard_size=old_size)
    seen = []
    for state in states_during(partial(new.save_pretrained, max_shard_size=new_size), tmp_path / "model", monkeypatch):
        seen.append((ours := load(state)).config.model_type)
        for loaded in (ours, load_in_transformers(state)):
            assert_same(loaded, new if seen[-1] == "mistral" else old)
    assert seen == sorted(seen) and set(seen) == {"llama", "mistral"}


def test_both_libraries_load_a_tokenizers_killed_save(tmp_path, monkeypatch):
    old = AutoTokenizer.from_pretrained(vocabularies.save(tmp_path / "model", vocabularies.sentencepiece()))
    new = AutoTokenizer.from_pretrained(vocabularies.save(tmp_path / "other", vocabularies.byte_level()))
    old.chat_template, new.chat_template = {"default": "a", "tool_use": "b"}, None
    old.save_pretrained(tmp_path / "model")

    def traits(tokenizer):
        return tokenizer.encode("the cat"), tokenizer.eos_token_id, tokenizer.chat_template

    for state in states_during(new.save_pretrained, tmp_path / "model", monkeypatch):
        ours, theirs = (traits(each.from_pretrained(state)) for each in (AutoTokenizer, transformers.AutoTokenizer))
        assert ours == theirs and ours in (traits(old), traits(new))
    assert ours == traits(new)


def test_a_save_waits_for_a_load_that_has_begun(folder, monkeypatch):
    other, fill = load(tiny.checkpoint("mistral")), weights._fill
    saver = threading.Thread(target=other.save_pretrained, args=[folder])

    def save_meanwhile(*arguments, **options):
        if saver.ident is None:
            saver.start()
            saver.join(0.5)
        fill(*arguments, **options)

    monkeypatch.setattr(weights, "_fill", save_meanwhile)
    assert_same(load(folder))
    saver.join()
    assert_same(load(folder), other)


def test_a_load_is_refused_if_another_program_changes_its_files(folder, monkeypatch):
    fill = weights._fill

    def save_meanwhile(*arguments, **options):
        fill(*arguments, **options)
        os.replace(shutil.copy(folder / SINGLE, folder / "copy"), folder / SINGLE)
        monkeypatch.undo()

    monkeypatch.setattr(weights, "_fill", save_meanwhile)
    with pytest.raises(OSError, match=f"{SINGLE} changed while it was being read"):
        load(folder)


def test_a_load_is_refused_if_another_program_rewrites_a_file_in_place(folder, monkeypatch):
    fill = weights._fill

    def start_copying_over_it(*arguments, **options):
        os.truncate(folder / SINGLE, 0)  # as `cp` does first. Reading a mapped page would kill the process
        fill(*arguments, **options)

    monkeypatch.setattr(weights, "_fill", start_copying_over_it)
    with pytest.raises(OSError, match=f"{SINGLE} changed while it was being read"):
        load(folder)
