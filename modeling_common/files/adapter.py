"""Finds the base model of a folder or a repository that holds a peft adapter."""

from collections.abc import Iterator
from contextlib import contextmanager

from .source import ADAPTER_FILE, Source

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


def base_of(source: Source) -> Source | None:
    """The model that the adapter here belongs to, which may lie beside it. None if there is no adapter."""
    if source.gguf:
        return None
    has_config = source.find("config.json")  # first, because a cached config tells an absent file from an absent hub
    if (settings := source.read_json(ADAPTER_FILE)) is None:
        return None
    if has_config and any(map(source.find, WEIGHT_FILES)):
        return source
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise ValueError(
            f"{source.name} holds an adapter with no base_model_name_or_path. Load its base model, and pass the "
            "adapter to load_adapter, or to a command's --adapter."
        )
    return Source(name, **source.hub_options | {"revision": settings.get("revision")})


@contextmanager
def model_and_adapter(source: Source) -> Iterator[tuple[Source, Source | None]]:
    """Where the model's own files are, held for reading, and where its adapter is if it has one."""
    with source.held(), ((base := base_of(source)) or source).held() as model:
        yield model, base and source
