"""The supervisor's child processes, from both sides. Each has a channel to it, and exits when that closes."""

import asyncio
import logging
import signal
import socket
import sys
import warnings
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn, Self

from antiphon.server.channel import Channel
from antiphon.server.tasks import fastest_loop, within

EXIT_SECONDS = 10

log = logging.getLogger("antiphon")


class Child(NamedTuple):
    process: asyncio.subprocess.Process
    channel: Channel

    @classmethod
    async def start(cls, module: str, name: str, receiver: object, *descriptors: int) -> Self:
        """Runs a module that calls `run_child`. It inherits the `descriptors`."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, str(theirs.fileno())),
                pass_fds=[theirs.fileno(), *descriptors],
                stdin=asyncio.subprocess.DEVNULL,
            )
        channel = Channel(name)
        channel.receiver = receiver
        await asyncio.get_running_loop().create_connection(lambda: channel, sock=ours)
        return cls(process, channel)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()

    async def stop(self) -> None:
        self.channel.close()
        with suppress(TimeoutError):
            await within(EXIT_SECONDS, self.process.wait())
        self.kill()


def log_to_stderr() -> None:
    logging.basicConfig(format="antiphon: %(message)s")
    log.setLevel(logging.INFO)


def run_child(main: Callable[[Channel], Awaitable[int]]) -> NoReturn:
    """Runs `main` with the channel to the supervisor, and exits with its result. It must set the receiver at once."""

    async def connected() -> int:
        channel, own = Channel("the supervisor"), socket.socket(fileno=int(sys.argv[1]))
        running = asyncio.ensure_future(main(channel))
        await asyncio.sleep(0)
        await asyncio.get_running_loop().create_connection(lambda: channel, sock=own)
        return await running

    for stop in (signal.SIGINT, signal.SIGTERM):  # they may reach the whole group, and there are calls to drain
        signal.signal(stop, signal.SIG_IGN)
    log_to_stderr()
    warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
    with asyncio.Runner(loop_factory=fastest_loop()) as runner:
        sys.exit(runner.run(connected()))
