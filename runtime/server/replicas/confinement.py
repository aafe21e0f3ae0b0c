"""Keeps a local Ray cluster off the network, where Ray has no setting for that.

It replaces a private function of Ray's. If a later Ray renames that, the server fails to start, and exposes nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keeps `ray.init` from starting a process that queries clouds' metadata services even with the dashboard off."""
    services: Any = import_module("ray._private.services")
    start, services.start_api_server = services.start_api_server, lambda *_, **__: (None, None)
    try:
        yield
    finally:
        services.start_api_server = start
