"""Reads a YAML file whose tags name Python classes, and builds none of them."""

from pathlib import Path
from typing import Any, NamedTuple

from antiphon.scheduler.errors import WeightsError


class _Tagged(NamedTuple):
    tag: str
    value: Any


def read_yaml(path: Path) -> "Section":
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Keeps an unknown tag as data, beside its mapping or its text."""

    def keep(loader: Any, tag: str, node: Any) -> _Tagged:
        return _Tagged(tag, loader.construct_mapping(node) if node.id == "mapping" else node.value)

    Loader.add_multi_constructor("", keep)
    root = yaml.load(path.read_bytes(), Loader)
    return Section(path, "", root, root)


class Section:
    """One mapping of the file. Each method takes a key, and refuses a value that the codec does not implement."""

    def __init__(self, path: Path, prefix: str, values: Any, root: dict[str, Any]) -> None:
        if not isinstance(values, dict):
            raise WeightsError(f"{prefix[:-1] or 'the top level'} in {path} is not a mapping")
        self._path, self._prefix, self._root, self._unread = path, prefix, root, dict(values)

    def section(self, key: str, kind: str) -> "Section":
        if key not in self._unread:
            raise WeightsError(f"{self._path} lacks {self._prefix}{key}")
        tag, values = found if isinstance(found := self._unread.pop(key), _Tagged) else ("untagged", None)
        if not (tag.startswith("!new:") and tag.endswith(f".{kind}")):
            raise self._refusal(key, tag, f"a {kind}")
        return Section(self._path, f"{self._prefix}{key}.", values, self._root)

    def size(self, key: str, default: int) -> int:
        value = self._value(key, default)
        if type(value) is not int or value < 1:
            raise self._refusal(key, value, "a positive whole number")
        return value

    def number(self, key: str, default: float) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            raise self._refusal(key, value, "a positive number")
        return float(value)

    def require(self, key: str, wanted: object, default: object) -> None:
        if (value := self._value(key, default)) != wanted:
            raise self._refusal(key, value, repr(wanted))

    def require_defaults(self, **defaults: object) -> None:
        for key, default in defaults.items():
            self.require(key, default, default)

    def finish(self) -> None:
        if self._unread:
            raise WeightsError(f"{self._prefix}{min(self._unread)} in {self._path} is not a supported setting")

    def _value(self, key: str, default: object) -> Any:
        value = self._unread.pop(key, default)
        if isinstance(value, _Tagged) and value.tag == "!ref":
            value = self._root.get(str(value.value).strip("<>"), value)
        if not isinstance(value, int | float | str | None):
            raise self._refusal(key, value.tag if isinstance(value, _Tagged) else type(value).__name__, "a plain value")
        return value

    def _refusal(self, key: str, value: object, wanted: str) -> WeightsError:
        return WeightsError(f"{self._prefix}{key} in {self._path} is {value!r}, and only {wanted} is supported")
