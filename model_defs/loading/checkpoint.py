"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import Any

from antiphon.scheduler.errors import AntiphonError, Unsupported, WeightsError

GENERATED = ("random", "tiny")  # sources that are not files: seeded noise, at real and at small shapes

log = logging.getLogger("antiphon")


_noted: ContextVar[list[Path] | None] = ContextVar("noted files", default=None)


@contextmanager
def noting_files() -> Iterator[list[Path]]:
    """Yields a growing list of the files that checkpoints hand out within the block."""
    token = _noted.set(files := list[Path]())
    try:
        yield files
    finally:
        _noted.reset(token)


class _Unreachable(WeightsError):
    """A file is not in the hub's cache, and the hub did not say whether it exists."""


class Checkpoint:
    """A model's files: in a folder, or in a repository on the hub, as `owner/name` or `owner/name@revision`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = Path(source) if Path(source).is_dir() else None
        self._repository, _, revision = source.partition("@")
        self._revision = revision or None
        self._found = False  # a file of it, so the hub's cache has at least part of the repository
        if self.folder:
            return
        if source.lower().endswith(".gguf") and (Path(source).is_file() or source.count("/") != 1):
            raise WeightsError(f"{source} is a GGUF file, which antiphon cannot load: give a safetensors checkpoint")
        if Path(source).is_file():
            raise WeightsError(f"weights {source!r} are a file: give the checkpoint's folder")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", source):
            raise WeightsError(f"weights {source!r} are not a folder, a hub id (owner/name), 'random' or 'tiny'")

    def find(self, *names: str) -> Path | None:
        """The path of the first of these files that exists, or None. One in the hub's cache needs no network.

        Offline, a file that the cache lacks is taken not to exist, if other files of the repository are there.
        """
        if cached := next(filter(None, map(self._at_hand, names)), None):
            return cached
        try:
            return next(filter(None, map(self._download, names)), None)
        except _Unreachable:
            if not (self._found or self._at_hand("config.json")):
                raise
            log.info("going on without %s, which the hub's cache of %s lacks", " or ".join(names), self.source)
            return None

    def file(self, *names: str) -> Path:
        """The path of the first of these files that exists."""
        if path := next(filter(None, chain(map(self._at_hand, names), map(self._download, names))), None):
            return path
        raise WeightsError(f"{self.source} has no {' or '.join(names)}")

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name))

    def _at_hand(self, name: str) -> Path | None:
        path = self.folder / name if self.folder else self._cached(name)
        if not isinstance(path, str | Path) or not Path(path).is_file():
            return None
        return self._hand_out(Path(path))

    def _cached(self, name: str) -> object:
        """The file's path in the hub's cache; None if that knows nothing of it; or a mark that it does not exist."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._repository, name, revision=self._revision)

    def _download(self, name: str) -> Path | None:
        if self.folder or not isinstance(self._cached(name), str | None):
            return None
        from huggingface_hub import errors, hf_hub_download

        log.info("downloading %s from %s", name, self.source)
        try:
            path = Path(hf_hub_download(self._repository, name, revision=self._revision))
        except errors.GatedRepoError as error:
            raise WeightsError(
                f"{self._repository} is gated: accept its terms at https://huggingface.co/{self._repository}, then run "
                "`hf auth login` or set HF_TOKEN to a token of that account"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise WeightsError(f"{self._repository} has no revision {self._revision!r}") from error
        except errors.RepositoryNotFoundError as error:
            raise WeightsError(
                f"{self.source} is no folder here, and the hub has no such repository, or none that you may read"
            ) from error
        except errors.LocalEntryNotFoundError as error:  # its own message blames the connection, whatever the cause
            raise _Unreachable(self._failure(name, error.__cause__ or error)) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise WeightsError(self._failure(name, error)) from error
        return self._hand_out(path)

    def _hand_out(self, path: Path) -> Path:
        self._found = True
        if (noted := _noted.get()) is not None:
            noted.append(path)
        return path

    def _failure(self, name: str, error: BaseException) -> str:
        from huggingface_hub import constants

        cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        if constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set; `antiphon download` fetches all that a model needs"
        return f"{self.source} is no folder here, and {name} is not cached and cannot be had from the hub ({cause})"


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def require(part: str, config: Mapping[str, Any], **known: object) -> None:
    """Refuses a setting that is not the `known` one. One that is left out is taken to be."""
    for key, value in known.items():
        if config.get(key, value) != value:
            raise Unsupported(f"the {part}'s {key} is not supported: {config[key]!r}")


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns whatever a damaged or foreign checkpoint makes a parser raise into one error that names it."""
    try:
        yield
    except (AntiphonError, MemoryError):
        raise
    except KeyError as error:
        raise WeightsError(f"{what} lacks {error}") from error
    except Exception as error:
        if isinstance(what, Path) and is_pointer(what):
            raise WeightsError(f"{what} is only a Git LFS pointer: run `git lfs pull`") from error
        raise WeightsError(f"cannot read {what}: {error}") from error


def not_finite(name: str, source: object) -> WeightsError:
    return WeightsError(f"{name} in {source} holds values that are not finite: the file is damaged")


def is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs")
