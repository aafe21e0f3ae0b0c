"""Keeps a duplex call through a dropped socket. The handler that opened the session runs it, on whichever socket."""

import asyncio
import hmac
import secrets
from contextlib import suppress
from typing import NamedTuple

from antiphon.scheduler.errors import AntiphonError
from antiphon.server.errors import Idle, ProtocolError, code_of
from antiphon.server.protocols.outbox import new_id
from antiphon.server.protocols.realtime.duplex import DuplexClientEvents
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import JsonFields, as_json
from antiphon.server.transport.sockets import Socket
from antiphon.server.transport.wire import Gone


class _Claim(NamedTuple):
    socket: Socket
    last_received: int
    released: asyncio.Event


class Resumable:
    """A duplex call that can move to another socket."""

    def __init__(self, call: DuplexClientEvents) -> None:
        self.token = secrets.token_urlsafe(24)
        self._call, self._worker = call, call.outbox.socket.worker
        self._tokens = [self.token]  # the one that was last used holds too: the new one may have been lost
        self._generation = 0
        self._claim: _Claim | None = None
        self._claimed = asyncio.Event()
        self._released = asyncio.Event()  # lets go of the handler of the socket in use

    async def run(self, resumable: dict[str, "Resumable"]) -> None:
        """Runs the call until it ends, or has had no socket for too long."""
        call = self._call
        if self._worker.config.resumes:
            resumable[call.id] = self
        try:
            while not await self._run_on_socket() and call.id in resumable:
                await self._wait_for_claim()
                if not self._claim:
                    return
                self._move(self._claim)
        finally:
            resumable.pop(call.id, None)
            self._released.set()
            if self._claim:
                self._claim.released.set()

    async def resume(self, socket: Socket, event: JsonFields) -> None:
        """Hands the call this socket, and returns once the call has done with it."""
        token = event.text("resume_token") or ""
        if not any(hmac.compare_digest(token.encode(), own.encode()) for own in self._tokens):
            raise ProtocolError("invalid_resume_token", "the resume token is wrong, or has been replaced")
        if self._claim:
            raise ProtocolError("session_resume_conflict", "another socket is resuming this session")
        last_received = event.number("last_received_server_event_seq", whole=True) or 0
        if not self._call.outbox.holds_all_after(last_received):
            gap = {"session_id": self._call.id, "reason": "the events after that one are no longer kept"}
            await socket.send({"type": "session.resync_required", "event_id": new_id("event"), **gap})
            return
        self.token = secrets.token_urlsafe(24)
        self._tokens = [token, self.token]
        claim = self._claim = _Claim(socket, last_received, asyncio.Event())
        self._claimed.set()
        await claim.released.wait()

    async def _run_on_socket(self) -> bool:
        """Runs the call until its socket drops or is replaced. Returns whether the call is over."""
        call, outbox = self._call, self._call.outbox
        with suppress(Gone):
            try:
                await until_first(call.run(), self._claimed.wait())
            except AntiphonError as error:
                call.out.refuse(error)
                name = "session.expired" if isinstance(error, Idle) else "session.closed"
                return await self._end(name, code_of(error))
            if call.closed:
                return await self._end("session.closed", "client_close")
            outbox.socket.write(
                as_json({"type": "session.replaced", "event_id": new_id("event"), "session_id": call.id})
            )
        outbox.socket.close()
        return call.closed

    async def _end(self, name: str, reason: str) -> bool:
        self._call.outbox.emit(name, session_id=self._call.id, reason=reason)
        self._call.session.close()  # first, so that the client's next call finds the room
        with suppress(Gone):
            await self._call.outbox.flush()
        return True

    async def _wait_for_claim(self) -> None:
        self._released.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._worker.config.limits.resume_seconds):
                await until_first(self._claimed.wait(), self._worker.engine.stopping.wait())

    def _move(self, claim: _Claim) -> None:
        self._claim, self._released = None, claim.released
        self._claimed.clear()
        self._generation += 1
        call = self._call
        greeting = {"type": "session.resumed", "session_id": call.id, "session": call.report()}
        call.outbox.move_to(claim.socket, claim.last_received, greeting | self.keys())

    def keys(self) -> dict[str, object]:
        return (
            {"resume_token": self.token, "attachment_generation": self._generation}
            if self._worker.config.resumes
            else {}
        )
