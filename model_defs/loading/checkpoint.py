"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from antiphon.scheduler.errors import AntiphonError, Unsupported, WeightsError

GENERATED = ("random", "tiny")  # sources that are not files: seeded noise, at real and at small shapes

log = logging.getLogger("antiphon")


class Checkpoint:
    """A model's files, in a folder or in a repository on the hub."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = Path(source) if Path(source).is_dir() else None
        if not self.folder and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise WeightsError(f"weights {source!r} are not a folder, a hub id (owner/name), 'random' or 'tiny'")

    def find(self, name: str) -> Path | None:
        """A file's path, or None if there is no such file. One in the hub's cache is used without the network."""
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if cached := try_to_load_from_cache(self.source, name):
            return Path(cached) if isinstance(cached, str) else None
        log.info("downloading %s from %s", name, self.source)
        try:
            return Path(hf_hub_download(self.source, name))
        except errors.GatedRepoError as error:
            raise WeightsError(
                f"{self.source} is gated: accept its terms at https://huggingface.co/{self.source}, then run "
                "`hf auth login` or set HF_TOKEN to a token of that account"
            ) from error
        except Exception as error:
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            raise WeightsError(
                f"{self.source} is no folder here, and {name} is not cached and cannot be had from the hub ({cause})"
            ) from error

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise WeightsError(f"{self.source} has no {name}")

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name))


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


def is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs")
