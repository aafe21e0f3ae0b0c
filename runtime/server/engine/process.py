"""The engine's process: it loads the model, and then serves each worker that connects."""

import asyncio
import logging
import os
import threading

from prometheus_client import Metric

from antiphon.api.loop_waker import LoopWaker
from antiphon.engine.process import share_one_heap
from antiphon.server.channel import Channel
from antiphon.server.children import run_child
from antiphon.server.config import Config
from antiphon.server.engine.host import Host, WorkerLink
from antiphon.server.engine.interface import EngineControl, Loaded
from antiphon.server.engine.served_model import ServedModel
from antiphon.server.metrics import EngineMetrics
from antiphon.server.tasks import until_first

log = logging.getLogger("antiphon")


class _Control(EngineControl):
    def __init__(self) -> None:
        self.model: ServedModel | None = None
        self.stopped = asyncio.Event()  # the engine's thread has

    async def load(self, config: Config, address: str) -> Loaded:
        loop = asyncio.get_running_loop()
        model = self.model = await asyncio.to_thread(ServedModel, config)
        self._metrics, host, waker = EngineMetrics(model.backend), Host(model, config.limits), LoopWaker.of(loop)

        def watch() -> None:
            model.backend.join()
            waker.call_soon(self.stopped.set)

        threading.Thread(target=watch, daemon=True).start()
        self._server = await loop.create_unix_server(lambda: WorkerLink(host).channel, address)
        return Loaded(model.info, model.slowest_step_seconds)

    async def pulse(self) -> int:
        assert self.model
        return self.model.backend.pulse()

    async def measure(self) -> list[Metric]:
        return await asyncio.to_thread(self._metrics.collect)  # it takes the engine's lock


async def _main(supervisor: Channel) -> int:
    control = supervisor.receiver = _Control()
    share_one_heap()
    await until_first(supervisor.lost.wait(), control.stopped.wait())
    if not control.model:  # a load cannot be interrupted
        os._exit(0)
    failed = control.stopped.is_set()
    supervisor.close()
    control.model.backend.close()
    return int(failed)


if __name__ == "__main__":
    run_child(_main)
