"""Lists the packages. Five folders install as one, which setuptools cannot discover by itself."""

from pathlib import Path

from setuptools import setup

FOLDERS = ("runtime", "kernels", "model_defs", "profiling", "scheduler")

packages = (path.parent.parts for folder in FOLDERS for path in Path(folder).rglob("__init__.py"))
setup(packages=sorted(".".join(("antiphon", *parts)).replace("antiphon.runtime", "antiphon") for parts in packages))
