"""Passes a request on to the worker that holds its call."""

import httpx
from starlette.responses import Response
from websockets.asyncio.client import unix_connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from antiphon.server.errors import TooLarge
from antiphon.server.tasks import until_first
from antiphon.server.transport.sockets import Socket


async def relay_socket(socket: Socket, address: str, path: str, first: bytes | None = None) -> bool:
    """Carries a socket's messages both ways, after the `first`, until either end closes. False if nobody is there."""
    try:
        peer = await unix_connect(address, f"ws://worker{path}", compression=None, max_size=None, ping_interval=None)
    except (OSError, WebSocketException):
        return False

    async def inward() -> None:
        if first:
            await peer.send(first, text=True)
        while True:
            try:
                await peer.send(await socket.receive_raw())
            except TooLarge as error:
                await socket.refuse(error)
            except ConnectionClosed:  # the other direction still has its last events to deliver
                await socket.wire.receive()

    async def outward() -> None:
        try:
            while True:
                socket.write(await peer.recv(decode=False))
                await socket.drain()
        except ConnectionClosed as closed:
            socket.close(closed.rcvd.code if closed.rcvd else 1011)

    try:
        await until_first(outward(), inward())
    finally:
        peer.transport.close()
    return True


async def relay_post(address: str, path: str) -> Response | None:
    """The answer to a POST with no body, or None if nobody is there."""
    try:
        async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(verify=False, uds=address)) as client:
            answer = await client.post(f"http://worker{path}")
    except httpx.HTTPError:
        return None
    return Response(answer.content, answer.status_code, media_type=answer.headers.get("content-type"))
