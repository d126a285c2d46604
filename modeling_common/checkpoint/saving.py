"""`save_pretrained`: a folder that this library and transformers both load."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

from ..kernels.dispatch import PLAIN_TYPES
from .loading import skeleton
from .weights import EMBEDDING, HEAD, INDEX_FILE, SINGLE_FILE

if TYPE_CHECKING:
    from ..causal_lm import CausalLM


def save_pretrained(model: "CausalLM", folder: str | os.PathLike[str], max_shard_size: int | str) -> None:
    folder = Path(folder).expanduser()
    tensors = _checked_state(model)
    is_tied = tensors[HEAD].data_ptr() == tensors[EMBEDDING].data_ptr()
    if is_tied:
        del tensors[HEAD]
    config = model.config.from_dict(model.config.to_dict(), dtype=model.dtype, tie_word_embeddings=is_tied).to_dict()
    config.pop("auto_map", None)  # it names code files that are not saved
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_size)
    documents = {
        "generation_config.json": model.generation_config.to_dict(),
        "config.json": {**config, "architectures": [type(model).__name__]},
    }
    if split.is_sharded:
        documents[INDEX_FILE] = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as temporary:
        staging = Path(temporary)
        for filename, names in split.filename_to_tensors.items():
            save_file({name: tensors[name].contiguous() for name in names}, staging / filename, {"format": "pt"})
        for filename, document in documents.items():
            (staging / filename).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
        _swap_in(staging, folder)


def _checked_state(model: "CausalLM") -> dict[str, Any]:
    """The weights, provided that they can be loaded again."""
    tensors = model.state_dict()
    expected = skeleton(type(model), model.config).state_dict()
    for name in sorted(tensors.keys() | expected.keys()):
        tensor = tensors.get(name)
        if type(tensor) not in PLAIN_TYPES or name not in expected or tensor.shape != expected[name].shape:  # type: ignore[union-attr]
            raise ValueError(
                f"The model can't be saved, because {name} is not as its config describes it. "
                "Merge adapters first; quantised and split models can't be saved."
            )
    return tensors


def _swap_in(staging: Path, folder: Path) -> None:
    """Replaces the old checkpoint with the staged one, or puts the old one back."""
    new = [path.name for path in staging.iterdir()]
    stale = [SINGLE_FILE, INDEX_FILE, *(path.name for path in folder.glob("model-*-of-*.safetensors"))]
    old = Path(tempfile.mkdtemp(dir=folder, prefix="replaced-"))  # outside `staging`, which is always deleted
    moves = [(folder / name, old / name) for name in {*new, *stale} if (folder / name).exists()]
    moves += [(staging / name, folder / name) for name in new]
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(done):
            if target.exists():
                os.replace(target, source)
        old.rmdir()
        raise
    shutil.rmtree(old)
