"""Other projects' code, as oracles for tests and as peers for benchmarks.

`make references` unpacks these packages, without their dependencies, into build/references. Their `__init__` files
import whole serving stacks, so a module is imported here with the packages above it left empty.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

_UNPACKED = Path(__file__).resolve().parents[1] / "build" / "references"


def reference_path(name: str) -> Path:
    """The file or folder of a dotted name, from an installed package or an unpacked one."""
    top, *rest = name.split(".")
    spec = PathFinder.find_spec(top, [*sys.path, os.fspath(_UNPACKED)])
    if not spec or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"the reference package {top} is missing: run `make references`", name=top)
    path = Path(next(iter(spec.submodule_search_locations)), *rest)
    return path if path.is_dir() else path.with_suffix(".py")


def reference(name: str) -> ModuleType:
    parts = name.split(".")
    for package in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [os.fspath(reference_path(package))]
    return import_module(name)
