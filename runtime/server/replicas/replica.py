"""One replica, as a Ray actor: a whole server, on a port of its own that only HAProxy calls."""

import asyncio
import logging
from contextlib import AsyncExitStack
from dataclasses import replace

from ray import util

from antiphon.server.config import Config
from antiphon.server.supervisor import Supervisor
from antiphon.server.tasks import until_first
from antiphon.server.transport.listening import listen

log = logging.getLogger("antiphon")


class Replica:
    def __init__(self, config: Config) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("antiphon: %(message)s"))
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        self._config = replace(config, tls_cert=None, tls_key=None)
        self._running, self._ending = AsyncExitStack(), asyncio.Event()

    async def start(self) -> tuple[str, str, int]:
        """Loads the model. Returns its name, and the replica's host and port."""
        listener = listen(replace(self._config, host=util.get_node_ip_address(), port=0))
        self._supervisor = Supervisor(self._config, listener)
        await self._running.enter_async_context(self._supervisor.running())
        host, port = listener.getsockname()[:2]
        return await self._supervisor.load(), host, port

    async def watch(self) -> str:
        """Returns the cause once its engine has died or hung, and its callers have been told."""
        await until_first(self._supervisor.watch(), self._ending.wait())
        return str(self._supervisor.failure)

    async def measure(self) -> bytes:
        return await self._supervisor.measure()

    async def drain(self) -> None:
        self._ending.set()
        await self._supervisor.drain()

    async def stop(self) -> None:
        self._ending.set()
        await self._running.aclose()
