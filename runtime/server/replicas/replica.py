"""One replica of the server under Ray Serve: the whole app, and an engine of its own."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray import serve, util
from ray.exceptions import TaskCancelledError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from antiphon.server.app import make_app
from antiphon.server.config import Config
from antiphon.server.replicas.confinement import bind_grpc_to_loopback
from antiphon.server.transport.guards import is_loopback
from antiphon.server.worker.client import WorkerClient

FORWARD_SECONDS = 0.5  # for Serve to pass a dying replica's last messages to its clients
MEASURE_SECONDS = 5

log = logging.getLogger("antiphon")


class _ReplicaClient(WorkerClient):
    """A worker client whose metrics cover every replica, with a label for each, as a scrape reaches any one of them."""

    async def measure(self) -> bytes:
        context = serve.get_replica_context()
        everyone = serve.get_deployment_handle(context.deployment, context.app_name).broadcast("measure")
        merged: dict[str, Metric] = {}
        for answer in await everyone.results_async(timeout_s=MEASURE_SECONDS, return_exceptions=True):
            if not isinstance(answer, BaseException):
                replica, text = answer
                for family in text_string_to_metric_families(text.decode()):
                    into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                    into.samples += [s._replace(labels={"replica": replica, **s.labels}) for s in family.samples]
        return generate_latest(SimpleNamespace(collect=merged.values))


class Replica:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("antiphon: %(message)s"))
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        if is_loopback(util.get_node_ip_address()):
            bind_grpc_to_loopback()
        self._worker, self._running = _ReplicaClient(config), AsyncExitStack()
        await self._running.enter_async_context(self._worker.running())
        await self._worker.ready()
        self._watching = asyncio.create_task(self._die_with_the_engine())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _silent_once_gone(make_app(self._worker))

    async def model(self) -> str:
        return self._worker.model.name

    async def measure(self) -> tuple[str, bytes]:
        return serve.get_replica_context().replica_id.unique_id, await WorkerClient.measure(self._worker)

    async def drain(self) -> None:
        await self._worker.drain()
        await asyncio.sleep(FORWARD_SECONDS)

    async def __del__(self) -> None:
        await self._running.aclose()

    async def _die_with_the_engine(self) -> None:
        """Exits when the engine fails. Being idle, the replica would get every new call until a health check."""
        await self._worker.failed.wait()
        log.error("%s", self._worker.failure)
        await self.drain()
        os._exit(1)


def _silent_once_gone(app: ASGIApp) -> ASGIApp:
    """Drops messages to a client that has left, for each of which Serve's proxy would log a traceback."""

    async def serve_one(scope: Scope, receive: Receive, send: Send) -> None:
        gone = False

        async def receive_next() -> Message:
            nonlocal gone
            try:
                message = await receive()
            except TaskCancelledError:  # the proxy has dropped the request, as its client has left
                gone = True
                return {"type": f"{scope['type']}.disconnect", "code": 1006}
            gone |= message["type"] == "websocket.disconnect"
            return message

        async def send_if_there(message: Message) -> None:
            if not gone:
                await send(message)

        await app(scope, receive_next, send_if_there)

    return serve_one
