"""A bare WebSocket echo, on the websockets library and uvloop: a yardstick for the server's CPU per frame."""

import asyncio
import sys

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed

from antiphon.server.tasks import fastest_loop


async def _echo(socket: ServerConnection) -> None:
    try:
        await socket.send('{"type":"session.created"}')
        async for message in socket:
            await socket.send(message)
    except ConnectionClosed:
        pass


async def _main() -> None:
    async with serve(_echo, "127.0.0.1", 0, compression=None) as server:
        print(f"serving echo at http://127.0.0.1:{next(iter(server.sockets)).getsockname()[1]}", file=sys.stderr)
        await server.serve_forever()


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=fastest_loop()) as runner:
        runner.run(_main())
