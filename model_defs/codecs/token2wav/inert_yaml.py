"""Reads a YAML file whose tags name Python classes, and builds none of them."""

import re
from pathlib import Path
from typing import Any

from antiphon.scheduler.errors import WeightsError


def read_yaml(path: Path) -> "Section":
    import yaml

    return Section(path, "", yaml.compose(path.read_bytes(), yaml.SafeLoader), None)


class Section:
    """One mapping of the file, as the parser's nodes. Only plain scalars are ever turned into values."""

    def __init__(self, path: Path, prefix: str, node: Any, root: "Section | None") -> None:
        if node is None or node.id != "mapping":
            raise WeightsError(f"{prefix[:-1] or 'the top level'} in {path} is not a mapping")
        self._path, self._prefix, self._root = path, prefix, root or self
        self._nodes = {key.value: value for key, value in node.value}
        self._unread = set(self._nodes)

    def section(self, key: str, kind: str) -> "Section":
        if key not in self._nodes:
            raise WeightsError(f"{self._path} lacks {self._prefix}{key}")
        self._unread.discard(key)
        node = self._nodes[key]
        if not (node.tag.startswith("!new:") and node.tag.endswith(f".{kind}")):
            raise self._refusal(key, node.tag, f"a {kind}")
        return Section(self._path, f"{self._prefix}{key}.", node, self._root)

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
        import yaml

        self._unread.discard(key)
        if (node := self._nodes.get(key)) is None:
            return default
        if node.tag == "!ref" and (name := re.fullmatch(r"<(\w+)>", str(node.value))):
            node = self._root._nodes.get(name[1], node)
        if node.id != "scalar" or not re.fullmatch(r"tag:yaml.org,2002:(int|float|bool|str|null)", node.tag):
            raise self._refusal(key, node.tag, "a plain value")
        return yaml.constructor.SafeConstructor().construct_object(node)

    def _refusal(self, key: str, value: object, wanted: str) -> WeightsError:
        return WeightsError(f"{self._prefix}{key} in {self._path} is {value!r}, and only {wanted} is supported")
