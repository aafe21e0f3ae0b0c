"""Runs the app on uvicorn, from the port's binding to the drain."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from antiphon.engine.process import short_collections
from antiphon.scheduler.errors import InvalidInput
from antiphon.server.app import make_app
from antiphon.server.config import Config
from antiphon.server.tasks import fastest_loop, until_first
from antiphon.server.worker.client import FAREWELL_SECONDS, WorkerClient

SLACK_BYTES = 2**20  # a message this far past the limit still gets the protocol's error, and not just a close

log = logging.getLogger("antiphon")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to us. Uvicorn's own handlers would close every WebSocket at once."""
        yield


def serve(config: Config) -> None:
    """Serves until a signal, and then drains. Raises if the model does not load or the engine dies."""
    logging.basicConfig(format="antiphon: %(message)s")
    log.setLevel(logging.INFO)
    if config.replicas:
        from antiphon.server.replicas import deploy

        return deploy.serve(config)
    with _listen(config) as listener, short_collections(), asyncio.Runner(loop_factory=fastest_loop()) as runner:
        return runner.run(_serve(config, listener))


def _listen(config: Config) -> socket.socket:
    """Opens the port. That comes before the model loads, so that a port in use is reported at once."""
    try:
        family = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {config.host} port {config.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a peer that never reads again would keep its closed socket for ever
        milliseconds = min(round(config.limits.idle_seconds * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


async def _serve(config: Config, listener: socket.socket) -> None:
    worker, stops = WorkerClient(config), asyncio.Semaphore(0)
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, stops.release)
    settings = uvicorn.Config(
        make_app(worker),
        lifespan="off",
        log_config=None,  # or it would log every query string, and so any key in it
        access_log=False,
        server_header=False,
        ws="websockets-sansio",
        ws_max_size=config.limits.message_bytes + SLACK_BYTES,
        ws_per_message_deflate=False,  # audio barely shrinks, and every call would pay for it
        timeout_graceful_shutdown=FAREWELL_SECONDS,
    )
    server = _Server(settings)
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    async def run() -> None:
        await worker.ready()
        log.info("serving %s at %s", worker.model.name, url)
        await worker.failed.wait()

    async with worker.running():
        log.info("listening at %s", url)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await until_first(run(), stops.acquire())
            await until_first(worker.drain(), stops.acquire())  # a second signal does not wait
        finally:
            server.should_exit = True
            await serving
    if worker.failure:
        raise worker.failure
