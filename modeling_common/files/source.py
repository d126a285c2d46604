"""Where a checkpoint's files come from: a folder, or the hub one file at a time."""

import fnmatch
import functools
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from . import gguf_config
from .gguf_file import GgufFile, is_gguf
from .replacing import reading

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
CONNECTION = "the connection, HF_HUB_OFFLINE and local_files_only"
ADAPTER_FILE = "adapter_config.json"
OTHER_FORMATS = {
    ADAPTER_FILE: "It holds only a peft adapter, whose base_model_name_or_path names the model.",
    "model-*-of-*.safetensors": "It has shards, so download the whole checkpoint again, its JSON files included.",
    "pytorch_model*.bin": (
        "It has pickled .bin weights, which can run code and are never read. "
        "Convert them once: load them in transformers and call save_pretrained."
    ),
    "consolidated*": "Its consolidated weights are in their maker's own format: use the Hugging Face conversion.",
    "*.gguf": "It holds GGUF files. Add one's name after a slash, or pass it as gguf_file=: {found}.",
}
STATUS_ADVICE = {
    401: "It doesn't accept the token. Run `hf auth login` or pass another token=.",
    403: "Access is forbidden. Check that the token may read this repository, and that no proxy blocks the hub.",
    429: "It has had too many requests. Wait and try again; `hf auth login` raises the rate limit.",
}
MADE_FROM_GGUF = {"config.json": gguf_config.model_config, "generation_config.json": gguf_config.generation_config}


class Source:
    """A checkpoint folder, a hub repository, or a GGUF file in either. Nothing is downloaded until it is asked for."""

    def __init__(
        self,
        name_or_path: str | os.PathLike[str],
        subfolder: str | None = None,
        gguf_file: str | os.PathLike[str] | None = None,
        **hub_options: Any,
    ) -> None:
        self.name = self.location = os.fspath(name_or_path)  # the location is the folder or the repository
        self.gguf_filename = None if gguf_file is None else os.path.expanduser(gguf_file)
        if self.gguf_filename is not None:
            self.name = os.path.join(self.location, self.gguf_filename)
        if self.gguf_filename is None or os.path.isabs(self.gguf_filename):
            self.location, self.gguf_filename = _split_off_gguf(self.name)
        self.subfolder = subfolder or ""
        self.hub_options = hub_options
        if hub_options.get("cache_dir"):
            hub_options["cache_dir"] = Path(hub_options["cache_dir"]).expanduser()
        path = Path(os.path.expanduser(self.location))
        if path.is_file():
            raise NotADirectoryError(
                f"{self.location} is a file. Give the folder that holds the checkpoint, or a GGUF file alone."
            )
        self.folder = path / self.subfolder if path.is_dir() else None
        self._stamps: dict[Path, object] = {}  # of each file in the folder, when it was first looked for
        self._hub_trouble: str | None = None  # why the hub was given up on, if it said why

    @classmethod
    def from_options(cls, name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> "Source":
        """Removes the keywords that locate a checkpoint from `options`, a `from_pretrained` call's."""
        options.pop("trust_remote_code", None)  # no code from a checkpoint is ever run
        given = {key: value for key in HUB_OPTIONS if (value := options.pop(key, None)) is not None}
        return cls(name_or_path, options.pop("subfolder", None), options.pop("gguf_file", None), **given)

    @contextmanager
    def held(self) -> Iterator["Source"]:
        """The files that are read in this block are of one checkpoint. This library's saves wait for its end.

        Other programs can't be made to wait, so if one changes a file, what was read is refused.
        """
        with reading(self.folder) if self.folder else nullcontext():
            try:
                yield self
            finally:  # a change is also the cause of whatever else went wrong
                if changed := [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]:
                    raise OSError(f"{changed[0]} changed while it was being read. Load it again when it is complete.")

    @functools.cached_property
    def gguf(self) -> GgufFile | None:
        """The GGUF file that is the whole checkpoint, if one was named. The files beside it are then never read."""
        return None if self.gguf_filename is None else GgufFile(self.gguf_filename, self._find_gguf_part)

    def _find_gguf_part(self, filename: str) -> Path:
        if (path := self.find(filename)) is not None:
            return path
        if filename != self.gguf_filename:
            raise FileNotFoundError(f"{self.location} lacks {filename}, a part of {self.gguf_filename}. Download it.")
        raise FileNotFoundError(self.explain_missing(filename))

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if self.folder is not None:
            path = self.folder / filename
            return path if self._stamps.setdefault(path, _stamp(path)) else None
        local = "file" if self.name.endswith(".gguf") else "folder"  # what the name may have been meant as
        try:
            return None if self._is_known_absent(filename) else self._download(filename)
        except errors.LocalEntryNotFoundError as error:
            self._hub_trouble = self._hub_trouble or _explain_status(error.__cause__)
            if self._cached_file() is None:
                if self._hub_trouble:
                    raise OSError(f"{self.name} could not be fetched. {self._hub_trouble}") from error
                raise OSError(
                    f"{self.name} is not a {local} or a cached model, and it could not be fetched from the hub. "
                    f"Check the name, {CONNECTION}."
                ) from error
            if not _is_http_404(error.__cause__):  # a mirror's way to say that there is no such file
                self._go_offline(filename)
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.location} is gated. Accept its licence on the hub, then run `hf auth login` or pass token=."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.location} has no revision {self.hub_options.get('revision')!r}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            hint = " A GGUF file on the hub is named OWNER/REPO/FILE.gguf." if ":" in self.name else ""
            raise FileNotFoundError(
                f"{self.name} is neither a {local} nor a model on the hub. Check the spelling; "
                f"for a private model, run `hf auth login` or pass token=.{hint}"
            ) from error
        except (errors.HfHubHTTPError, ValueError) as error:  # a forced download wraps the answer in a ValueError
            if trouble := _explain_status(error) or _explain_status(error.__cause__):
                raise OSError(f"{self.name} could not be fetched. {trouble}") from error
            raise

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if self.gguf is not None:
            return MADE_FROM_GGUF[filename](self.gguf) if filename in MADE_FROM_GGUF else None
        with reading(self.folder) if self.folder else nullcontext():
            path = self.find(filename)
            return None if path is None else read_json(path)

    def filenames(self) -> list[str]:
        """Every file's name, relative to the checkpoint. When the hub can't list them, the cached ones."""
        if self.folder is None and not self.hub_options.get("local_files_only"):
            options = {key: self.hub_options.get(key) for key in ("revision", "token")}
            try:
                paths = [Path(name) for name in huggingface_hub.list_repo_files(self.location, **options)]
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

    def explain_missing(self, wanted: str, other_formats: dict[str, str] = OTHER_FORMATS) -> str:
        """Says what the checkpoint holds in place of `wanted`, and what to do about it."""
        names = self.filenames()
        for pattern, advice in other_formats.items():
            if self.gguf_filename and pattern != "*.gguf":
                continue
            if found := fnmatch.filter(names, pattern):
                return f"{self.location} has no {wanted}. {advice.format(found=', '.join(found[:40]))}"
        if self.folder is None and self.hub_options.get("local_files_only"):
            advice = self._hub_trouble or f"To fetch the rest, check {CONNECTION}."
            return f"The cached copy of {self.location} has no {wanted}. {advice}"
        return f"{self.location} has no {wanted}. It holds: {', '.join(names[:12]) or 'nothing'}."

    def _download(self, filename: str) -> Path:
        download = functools.partial(
            huggingface_hub.hf_hub_download, self.location, filename, subfolder=self.subfolder, **self.hub_options
        )
        try:
            path = Path(download())
        except errors.HTTPError as error:
            if isinstance(error, errors.HfHubHTTPError) or self.hub_options.get("force_download"):
                raise
            # The connection dropped. huggingface_hub 2 then turns to the cached copy by itself, and 1 doesn't.
            path = Path(download(local_files_only=True))
        # The cache's folder is named after the commit. The other files come from it too, even if the branch moves on.
        self.hub_options["revision"] = path.parents[len(Path(self.subfolder, filename).parts) - 1].name
        return path

    def _go_offline(self, filename: str) -> None:
        """Stops asking the hub. From here on, only the cached files are read."""
        if not (self.hub_options.get("local_files_only") or huggingface_hub.constants.HF_HUB_OFFLINE):
            failure = f"The hub failed to send {filename}. {self._hub_trouble or ''}".strip()
            warnings.warn(f"{failure} Using the cached files of {self.location}.", stacklevel=3)
        self.hub_options["local_files_only"] = True

    def _is_known_absent(self, filename: str) -> bool:
        """Whether the cache records that the hub has no such file.

        Asking an unreachable hub for a file that isn't cached takes many retries, so this asks for a cached one.
        """

        def is_noted_absent() -> bool:
            return not isinstance(self._look_in_cache(filename), str | None)

        if self.gguf_filename or not is_noted_absent() or (cached := self._cached_file()) is None:
            return False
        self._download(cached.name)  # moves the cache on to the newest commit, which may have the file
        return is_noted_absent()

    def _cached_file(self) -> Path | None:
        """A cached file of this checkpoint, if it has been fetched before."""
        filenames = [self.gguf_filename] if self.gguf_filename else ["config.json", "tokenizer.json", ADAPTER_FILE]
        paths = (self._look_in_cache(filename) for filename in filenames)
        return next((Path(path) for path in paths if isinstance(path, str)), None)

    def _look_in_cache(self, filename: str) -> object:
        """A path, a note that the hub has no such file, or None."""
        options = {key: self.hub_options.get(key) for key in ("revision", "cache_dir")}
        return huggingface_hub.try_to_load_from_cache(
            self.location, Path(self.subfolder, filename).as_posix(), **options
        )


def _split_off_gguf(name: str) -> tuple[str, str | None]:
    """The folder or repository in a name, and the GGUF file if the name ends in one, as owner/repo/model.gguf does."""
    path = Path(os.path.expanduser(name))
    if path.is_dir() or not (path.suffix.lower() == ".gguf" or (path.is_file() and is_gguf(path))):
        return name, None
    if path.parent.is_dir():
        return os.fspath(path.parent.absolute()), path.name
    if path.is_absolute() or name.startswith(".") or len(path.parts) < 2:
        raise FileNotFoundError(f"{name} doesn't exist, and nor does its folder.")
    return "/".join(path.parts[:2]), "/".join(path.parts[2:]) or None  # a repository's own name may end in .gguf


def _stamp(path: Path) -> object:
    """What tells one version of a file from the next. None if there is no such file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _explain_status(error: BaseException | None) -> str | None:
    """What the hub's answer means, if it refused or failed."""
    if not isinstance(error, errors.HfHubHTTPError) or _is_http_404(error):
        return None
    status, said = error.response.status_code, f" ({error.server_message})" if error.server_message else ""
    advice = STATUS_ADVICE.get(status, "The fault is the hub's, so try again later." if status >= 500 else "")
    return f"The hub answered {status}{said}. {advice}".strip()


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
