"""Where a checkpoint's files come from: a folder, or the hub one file at a time."""

import fnmatch
import json
import os
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
CONNECTION = "the connection, HF_HUB_OFFLINE and local_files_only"
ADAPTER_FILE = "adapter_config.json"
OTHER_FORMATS = {
    ADAPTER_FILE: "It holds only a peft adapter: load its base model, then peft.PeftModel.from_pretrained.",
    "model-*-of-*.safetensors": "It has shards, so download the whole checkpoint again, its JSON files included.",
    "pytorch_model*.bin": (
        "It has pickled .bin weights, which can run code and are never read. "
        "Convert them once: load them in transformers and call save_pretrained."
    ),
    "consolidated*": "Its consolidated weights are in their maker's own format: use the Hugging Face conversion.",
    "*.gguf": "It holds GGUF files: load the safetensors checkpoint that they were made from.",
}


class Source:
    """A checkpoint folder or hub repository. Nothing is downloaded until it is asked for by name."""

    def __init__(self, name_or_path: str | os.PathLike[str], subfolder: str | None = None, **hub_options: Any) -> None:
        self.name = os.fspath(name_or_path)
        self.subfolder = subfolder or ""
        self.hub_options = hub_options
        if hub_options.get("cache_dir"):
            hub_options["cache_dir"] = Path(hub_options["cache_dir"]).expanduser()
        path = Path(os.path.expanduser(self.name))
        if path.suffix == ".gguf":
            raise ValueError(f"{self.name} is a GGUF file. Load the safetensors checkpoint that it was made from.")
        if path.is_file():
            raise NotADirectoryError(f"{self.name} is a file. Give the folder that holds config.json and the weights.")
        self.folder = path / self.subfolder if path.is_dir() else None

    @classmethod
    def from_options(cls, name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> "Source":
        """Removes the keywords that locate a checkpoint from `options`, a `from_pretrained` call's."""
        options.pop("trust_remote_code", None)  # no code from a checkpoint is ever run
        given = {key: value for key in HUB_OPTIONS if (value := options.pop(key, None)) is not None}
        return cls(name_or_path, options.pop("subfolder", None), **given)

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        try:
            return None if self._is_known_absent(filename) else self._download(filename)
        except errors.LocalEntryNotFoundError as error:
            if self._cached_file() is None:
                raise OSError(
                    f"{self.name} is not a folder or a cached model, and it could not be fetched from the hub. "
                    f"Check the name, {CONNECTION}."
                ) from error
            if not _is_http_404(error.__cause__):  # a mirror's way to say that there is no such file
                self._go_offline(filename)
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated. Accept its licence on its hub page, then run `hf auth login` or pass token=."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no revision {self.hub_options.get('revision')!r}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the hub. Check the spelling; "
                "for a private model, run `hf auth login` or pass token=."
            ) from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        return None if path is None else read_json(path)

    def filenames(self) -> list[str]:
        """Every file's name, relative to the checkpoint. When the hub can't list them, the cached ones."""
        if self.folder is None and not self.hub_options.get("local_files_only"):
            options = {key: self.hub_options.get(key) for key in ("revision", "token")}
            try:
                paths = [Path(name) for name in huggingface_hub.list_repo_files(self.name, **options)]
                return [p.relative_to(self.subfolder).as_posix() for p in paths if p.is_relative_to(self.subfolder)]
            except Exception:  # the transport's error types differ between releases of huggingface_hub
                pass
        if self.folder is not None:
            folder = self.folder
        elif cached := self._cached_file():
            folder = cached.parent
        else:
            return []
        return sorted(p.relative_to(folder).as_posix() for glob in ("*", "*/*") for p in folder.glob(glob))

    def explain_missing(self, wanted: str) -> str:
        """Says what the checkpoint holds in place of `wanted`, and what to do about it."""
        names = self.filenames()
        for pattern, advice in OTHER_FORMATS.items():
            if fnmatch.filter(names, pattern):
                return f"{self.name} has no {wanted}. {advice}"
        if self.folder is None and self.hub_options.get("local_files_only"):
            return f"The cached copy of {self.name} has no {wanted}. To fetch the rest, check {CONNECTION}."
        return f"{self.name} has no {wanted}. It holds: {', '.join(names[:12]) or 'nothing'}."

    def _download(self, filename: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.name, filename, subfolder=self.subfolder, **self.hub_options))

    def _go_offline(self, filename: str) -> None:
        """From here on the cached files are the checkpoint."""
        if not (self.hub_options.get("local_files_only") or huggingface_hub.constants.HF_HUB_OFFLINE):
            warnings.warn(f"The hub failed to send {filename}. Using the cached files of {self.name}.", stacklevel=3)
        self.hub_options["local_files_only"] = True

    def _is_known_absent(self, filename: str) -> bool:
        """Asking an unreachable hub for a file that isn't cached takes many retries; for a cached one, none."""

        def is_noted_absent() -> bool:
            return not isinstance(self._look_in_cache(filename), str | None)

        if not is_noted_absent() or (cached := self._cached_file()) is None:
            return False
        self._download(cached.name)  # moves the cache on to the newest commit, which may have the file
        return is_noted_absent()

    def _cached_file(self) -> Path | None:
        """One that shows that the checkpoint has been fetched before."""
        paths = (self._look_in_cache(filename) for filename in ("config.json", "tokenizer.json"))
        return next((Path(path) for path in paths if isinstance(path, str)), None)

    def _look_in_cache(self, filename: str) -> object:
        """A path, a note that the hub has no such file, or None."""
        options = {key: self.hub_options.get(key) for key in ("revision", "cache_dir")}
        return huggingface_hub.try_to_load_from_cache(self.name, Path(self.subfolder, filename).as_posix(), **options)


def _is_http_404(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
