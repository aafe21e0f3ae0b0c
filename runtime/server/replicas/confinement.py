"""Keeps a local Ray cluster off the network, in two places where Ray 2.61 has no setting for that.

Both replace a private function of Ray's. If a later Ray renames one, the server fails to start, and exposes nothing.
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


def bind_grpc_to_loopback() -> None:
    """Makes a replica's gRPC port listen on loopback. Serve would open it on every interface."""
    replica: Any = import_module("ray.serve._private.replica")
    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))
