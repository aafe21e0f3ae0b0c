"""Other projects' code, as oracles for tests and as peers for benchmarks.

`make references` unpacks these packages, without their dependencies, into build/references. Their `__init__` files
import whole serving stacks, so a module is imported here with the packages above it left empty.
"""

import __future__

import ast
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_UNPACKED = Path(__file__).resolve().parents[2] / "build" / "references"
_WANT_TORCHAUDIO = ("s3tokenizer", "stepaudio2", "torchaudio")


def reference_path(name: str) -> Path:
    """The file or folder of a dotted name, from an installed package or an unpacked one."""
    top, *rest = name.split(".")
    spec = PathFinder.find_spec(top, [*sys.path, os.fspath(_UNPACKED)])
    if not spec or not spec.submodule_search_locations:
        where = (
            "" if (_UNPACKED.parents[1] / "Makefile").exists() else " in a clone of antiphon, and run this from there"
        )
        raise ModuleNotFoundError(f"the reference package {top} is missing: run `make references`{where}", name=top)
    path = Path(next(iter(spec.submodule_search_locations)), *rest)
    return path if path.is_dir() else path.with_suffix(".py")


def reference(name: str, stand_ins: Mapping[str, object] | None = None) -> ModuleType:
    """Imports a reference module. `stand_ins` are absent modules that it imports, by name, lent for the import only."""
    parts = name.split(".")
    lent: dict[str, Any] = dict(stand_ins or {})
    if parts[0] in _WANT_TORCHAUDIO:
        lent.setdefault("torchaudio", _empty_package("torchaudio"))
    lent = {key: module for key, module in lent.items() if key not in sys.modules}
    sys.modules.update(lent)
    try:
        for package in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if package not in sys.modules:
                sys.modules[package] = _empty_package(package)
        return import_module(name)
    finally:
        # transformers asks whether torchaudio and librosa are there, and would fail on a hollow one.
        for key in [key for key in sys.modules if key in lent or key.split(".")[0] in lent]:
            del sys.modules[key]


def lift(module: str, *names: str, **known: object) -> SimpleNamespace:
    """The named definitions of a module that cannot be imported. Its classes keep only their first base.

    `known` are its globals.
    """
    import torch

    path = reference_path(module)
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            node.bases, node.decorator_list = node.bases[:1], []
    scope = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **known}
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), scope)
    return SimpleNamespace(**{name: scope[name] for name in names})


def _empty_package(name: str) -> ModuleType:
    package = ModuleType(name)
    package.__path__ = [os.fspath(reference_path(name))]
    return package
