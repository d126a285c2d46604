"""Checkpoints as people have them: in folders, on the hub, damaged, and saved again."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fa_models import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, MistralForCausalLM
from fa_models.modeling_common.checkpoint import saving
from tests import tiny
from tests.hub import GATED, TOKEN, serving

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
IDS = torch.tensor([tiny.tokens(20)])
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.checkpoint("llama"), tmp_path / "single")


@pytest.fixture
def sharded(tmp_path):
    tiny.oracle("llama").save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    return tmp_path / "sharded"


def first_shard(folder):
    return min(folder.glob("model-*"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    save_file(change(tensors), folder / SINGLE, {"format": "pt"})


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def load_in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_same(model, other=None):
    torch.testing.assert_close(model(IDS).logits, (other or tiny.oracle("llama"))(IDS).logits, atol=1e-4, rtol=0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


# ---- Folders ----

LAYOUTS = {
    "stray frequencies": (False, lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    "no prefix": (True, lambda t: {name.removeprefix("model."): w for name, w in without(t, HEAD).items()}),
    "tied, no head": (True, lambda t: without(t, HEAD)),
    "tied, only the head": (True, lambda t: without(t, EMBEDDING)),
    "tied, both": (True, lambda t: t | {HEAD: t[EMBEDDING].clone()}),
    "mixed dtypes": (False, lambda t: t | {NORM: t[NORM].bfloat16()}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensor_layouts_load_as_in_transformers(folder, layout):
    is_tied, change = LAYOUTS[layout]
    edit_json(folder / "config.json", tie_word_embeddings=is_tied)
    edit_tensors(folder, change)
    model = load(folder)
    assert_same(model, load_in_transformers(folder))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied


def test_a_stored_head_that_differs_wins_over_the_tie(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="differs"):
        model = load(folder)
    model.tie_weights()
    assert_same(model)


def test_consolidated_weights_are_never_opened(folder, sharded):
    for path in (folder, sharded):
        (path / "consolidated.safetensors").write_text("another format")
        assert_same(load(path))


def test_an_adapter_beside_the_weights_is_not_skipped_silently(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter.*not applied"):
        assert_same(load(folder))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_in_an_awkward_path(sharded, tmp_path, monkeypatch, encoding):
    edit_json(sharded / "generation_config.json", stop_strings=["fin de l'été"])
    for path in sharded.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    sharded.rename(tmp_path / "mes modèles [v2]")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    load("~", subfolder="mes modèles [v2]").save_pretrained("~/copie sûre")
    model = load(Path("~/copie sûre"))
    assert_same(model)
    assert model.generation_config.stop_strings == ["fin de l'été"]
    assert (tmp_path / "copie sûre" / SINGLE).is_file()


def test_the_model_does_not_depend_on_its_file(folder):
    model = load(folder)
    with (folder / SINGLE).open("r+b") as file:
        file.write(bytes((folder / SINGLE).stat().st_size))
    assert_same(model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: without(t, NORM), f"missing: {NORM}"),
        (lambda t: without(t, HEAD), f"missing: {HEAD}"),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "unexpected: .*q_proj.bias"),
        (lambda t: t | {NORM: torch.ones(1)}, rf"wrong shape: {NORM} \(stored as \(1,\)"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"quantised.*torchao.*{NORM}"),
        (lambda t: t | {NORM: t[NORM].to(torch.float8_e4m3fn)}, f"quantised.*torchao.*{NORM}"),
        (lambda t: t | {"norm.weight": t[NORM].clone()}, f"{NORM} is stored twice"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, change, cause):
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        (SINGLE, "pytorch_model-00001-of-00002.bin", "pickled .bin.*save_pretrained"),
        (SINGLE, "consolidated.safetensors", "consolidated.*Hugging Face conversion"),
        ("*", "model.Q4_K_M.gguf", "GGUF.*safetensors"),
        ("*", "adapter_config.json", "adapter.*base model"),
        ("*", "notes.txt", "no config.json. It holds: notes.txt"),
    ],
)
def test_another_format_is_named_with_the_way_out(folder, removed, added, cause):
    for path in folder.glob(removed):
        path.unlink()
    (folder / added).write_text("never read")
    with pytest.raises(FileNotFoundError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: first_shard(f).write_text("version https://git-lfs.github.com/spec/v1\n"), "00001.*git lfs pull"),
        (lambda f: os.truncate(first_shard(f), first_shard(f).stat().st_size - 1), "00001.*truncated.*again"),
        (lambda f: os.truncate(first_shard(f), 0), "00001.*truncated"),
        (lambda f: first_shard(f).unlink(), "lacks the shard model-00001"),
        (lambda f: (f / INDEX).unlink(), "has shards.*again"),
        (lambda f: edit_json(f / INDEX, weight_map=[]), "no weight_map"),
        (lambda f: edit_json(f / INDEX, weight_map={NORM: f"../single/{SINGLE}"}), "outside its folder"),
        (lambda f: edit_json(f / INDEX, weight_map={NORM: rf"..\single\{SINGLE}"}), "outside its folder"),
        (lambda f: edit_json(f / INDEX, weight_map={NORM: str(f.parent / "single" / SINGLE)}), "outside its folder"),
        (lambda f: os.truncate(f / "config.json", 40), "config.json is not valid JSON"),
        (lambda f: (f / "generation_config.json").write_text("[]"), "generation_config.json must hold a JSON object"),
        (lambda f: edit_json(f / "config.json", model_type="qwen2"), "qwen2.*only llama, mistral, phi3, gemma2"),
        (lambda f: edit_json(f / "config.json", quantization_config={"bits": 4}), "quantization_config.*torchao"),
    ],
)
def test_damage_is_named(sharded, folder, damage, cause):
    damage(sharded)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        load(sharded)


def test_a_file_or_another_family_is_refused(folder):
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        load(folder / SINGLE)
    with pytest.raises(ValueError, match="GGUF"):
        load(folder / "model.gguf")
    with pytest.raises(ValueError, match="llama config, not a mistral"):
        MistralForCausalLM.from_pretrained(folder)


PEAK = """
import sys, fa_models
def status(field):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(field))
before = status("VmRSS")
model = fa_models.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print((status("VmHWM") - before) / model.get_memory_footprint())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_peaks_at_little_more_than_the_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load(name)  # downloading is not measured
    assert 0.95 < float(subprocess.check_output([sys.executable, "-c", PEAK, name])) < 1.15


# ---- The hub ----


@pytest.fixture
def hub(tmp_path, sharded, monkeypatch):
    with serving() as server:
        server.repos = {"maker/model": sharded, GATED: sharded}
        for name, value in {
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi(server.url).list_repo_files)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        yield server


@pytest.mark.filterwarnings("error:The hub failed")
@pytest.mark.parametrize("is_mirror", [False, True], ids=["the hub", "a mirror with bare 404s"])
def test_the_hub_is_asked_only_for_what_is_needed(hub, sharded, is_mirror):
    hub.is_mirror = is_mirror
    for name in ("consolidated.safetensors", "pytorch_model.bin"):
        (sharded / name).write_text("another format")
    assert AutoConfig.from_pretrained("maker/model").hidden_size == 64
    assert set(hub.asked) == {"config.json"}
    assert_same(load("maker/model"))
    assert not {"consolidated.safetensors", "pytorch_model.bin"} & set(hub.asked)


def test_token_subfolder_and_cache_dir(hub, folder, sharded, tmp_path):
    folder.rename(sharded / "inner")
    assert_same(load(GATED, token=TOKEN, subfolder="inner", cache_dir=tmp_path / "mine"))
    assert len(list((tmp_path / "mine").glob(f"*/snapshots/*/inner/{SINGLE}"))) == 1


def test_a_cached_model_loads_offline_without_retries(hub, monkeypatch, recwarn):
    load("maker/model")
    hub.is_down, hub.asked = True, []
    assert_same(load("maker/model"))
    assert SINGLE not in hub.asked  # a file that isn't cached would be retried for many seconds
    hub.asked.clear()
    assert_same(load("maker/model", local_files_only=True))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(load("maker/model"))
    assert not hub.asked
    assert not [warning for warning in recwarn if "hub" in str(warning.message)]


def test_a_half_cached_model_says_that_the_hub_failed(hub):
    AutoConfig.from_pretrained("maker/model")
    hub.is_down = True
    with pytest.warns(UserWarning, match="hub failed"), pytest.raises(OSError, match=r"cached copy.*connection"):
        load("maker/model")


def test_a_file_added_by_a_later_commit_is_found(hub, sharded):
    (sharded / "generation_config.json").unlink()
    load("maker/model")
    (sharded / "generation_config.json").write_text('{"top_k": 7}')
    assert GenerationConfig.from_pretrained("maker/model").top_k == 7


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (GATED, {}, "gated.*licence.*token"),
        ("maker/modle", {}, "maker/modle.*spelling"),
        ("./no/such/folder", {}, "neither a folder nor"),
        ("maker/model", {"revision": "v9"}, "no revision 'v9'"),
        ("maker/model", {"local_files_only": True}, "not a folder or a cached model"),
    ],
)
def test_a_hub_failure_is_named(hub, name, options, cause):
    for loader in (AutoModelForCausalLM, AutoTokenizer):
        with pytest.raises(OSError, match=cause):
            loader.from_pretrained(name, **options)


def test_an_unreachable_hub_and_a_pickled_repository(hub, folder):
    hub.repos["maker/old"] = folder
    (folder / SINGLE).rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickled \.bin"):
        load("maker/old")
    hub.is_down = True
    with pytest.raises(OSError, match=r"could not be fetched.*connection"):
        load("maker/model")


# ---- Saving ----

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
