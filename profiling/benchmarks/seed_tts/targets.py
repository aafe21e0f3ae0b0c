"""The targets of a seed-tts-eval list: `id|prompt transcript|prompt clip|text to speak` on each line."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from antiphon.model_defs.text.decoding import read_text
from antiphon.scheduler.errors import InvalidInput

_NAME_BYTES = 200  # file systems allow 255


@dataclass(frozen=True)
class Target:
    id: str
    name: str  # the id as a file's name, unique in its list
    line: int
    clip: Path  # it may not exist: only a model that clones needs it
    text: str


def find_list(path: Path, language: str | None) -> Path:
    """Finds the list, given its path, a language's folder, or the folder above those."""
    if not path.is_dir():
        return path
    places = [path / (language or "en") / "meta.lst", path / "meta.lst"]
    if found := next((place for place in places if place.is_file()), None):
        return found
    raise InvalidInput(f"{path} has neither {places[0].relative_to(path)} nor meta.lst")


def read_targets(path: Path) -> list[Target]:
    targets: list[Target] = []
    names: set[str] = set()
    for line, row in enumerate(re.split(r"\r\n?|\n", _read(path)), 1):
        if not row.strip():
            continue
        fields = [field.strip() for field in row.split("|")]
        if len(fields) < 4:
            raise InvalidInput(f"{path}, line {line}: expected id|prompt transcript|prompt clip|text to speak")
        identifier, _, clip, text = fields[:4]
        if not identifier or not text:
            raise InvalidInput(f"{path}, line {line}: the {'text to speak' if identifier else 'id'} is empty")
        name = re.sub(r"[^\w.-]|^\.", "_", identifier).encode()[:_NAME_BYTES].decode(errors="ignore")
        while name.casefold() in names:
            name += f"-line-{line}"
        names.add(name.casefold())
        targets.append(Target(identifier, name, line, _find_clip(path.parent, clip), text))
    if not targets:
        raise InvalidInput(f"{path} lists no targets")
    return targets


def language_of(targets: list[Target]) -> str:
    chinese = sum(bool(re.search("[\u4e00-\u9fff]", target.text)) for target in targets)
    return "zh" if 2 * chinese > len(targets) else "en"


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return "".join(read_text(file))
    except (OSError, InvalidInput) as error:
        raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _find_clip(folder: Path, listed: str) -> Path:
    places = [folder / listed, folder / listed.replace("\\", "/"), folder / PureWindowsPath(listed).name]
    return next(filter(os.path.isfile, places), places[0])
