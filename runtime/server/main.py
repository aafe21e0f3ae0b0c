"""`antiphon serve`, from the port's binding to the drain."""

import asyncio
import logging
import signal
import socket

from antiphon.server.children import log_to_stderr
from antiphon.server.config import Config
from antiphon.server.supervisor import Supervisor
from antiphon.server.tasks import fastest_loop, until_first
from antiphon.server.transport.listening import listen, url_of

log = logging.getLogger("antiphon")


def serve(config: Config) -> None:
    """Serves until a signal, and then drains. Raises if the model does not load, or the engine dies or hangs."""
    log_to_stderr()
    if config.replicas:
        from antiphon.server.replicas import deploy

        return deploy.serve(config)
    with listen(config) as listener, asyncio.Runner(loop_factory=fastest_loop()) as runner:
        return runner.run(_serve(config, listener))


async def _serve(config: Config, listener: socket.socket) -> None:
    supervisor, stops = Supervisor(config, listener), asyncio.Semaphore(0)
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, stops.release)
    url = url_of(config, *listener.getsockname()[:2])

    async def run() -> None:
        log.info("serving %s at %s", await supervisor.load(), url)
        await supervisor.watch()

    async with supervisor.running():
        log.info("listening at %s", url)
        await until_first(run(), stops.acquire())
        await until_first(supervisor.drain(), stops.acquire())  # a second signal does not wait
    if supervisor.failure:
        raise supervisor.failure
