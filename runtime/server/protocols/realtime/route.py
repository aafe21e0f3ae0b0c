"""Tells the dialects apart, and opens a session in each one's way."""

from starlette.websockets import WebSocket

from antiphon.server.errors import ProtocolError
from antiphon.server.protocols.realtime import duplex
from antiphon.server.protocols.realtime.client_events import ClientEvents
from antiphon.server.protocols.realtime.outbox import BetaOutbox, Journal, Outbox
from antiphon.server.protocols.realtime.resume import Resumable
from antiphon.server.protocols.realtime.server_events import ServerEvents, error_event
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.transport.json_fields import JsonFields
from antiphon.server.transport.sockets import Socket, accepted

_YES = ("1", "true", "on")


async def converse(websocket: WebSocket) -> None:
    query = websocket.query_params
    waits = query.get("autostart") == "0" or query.get("resume") in _YES
    implied = "1" if waits or websocket.url.path.endswith("/duplex") else "0"
    async with accepted(websocket, error_event) as socket:
        if query.get("duplex", implied).lower() in _YES:
            await _duplex(socket, websocket.app.state.resumable, waits or "model" not in query)
        else:
            beta = "realtime=v1" in socket.headers.get("openai-beta", "")
            await _openai(BetaOutbox(socket) if beta else Outbox(socket))


async def _openai(outbox: Outbox) -> None:
    """Runs a call in OpenAI's dialect. The server speaks first, so the session opens with the defaults."""
    worker = outbox.socket.worker
    settings = RealtimeSettings(worker.model)
    async with worker.open("realtime", **settings.options()) as session:
        conversation = ClientEvents(ServerEvents(outbox, session, settings))
        outbox.emit("session.created", session=conversation.report())
        await conversation.run()


async def _duplex(socket: Socket, resumable: dict[str, Resumable], waits: bool) -> None:
    first = await socket.receive(opening=True) if waits else JsonFields({"type": "session.update"})
    if first.required("type", first.choice("type", ("session.update", "session.resume"))) == "session.resume":
        if not socket.worker.config.resumes:
            raise ProtocolError("unsupported_session_resume", "this server does not resume sessions")
        if not (dropped := resumable.get(first.text("session_id") or "")):
            raise ProtocolError("session_resume_expired", "that session has ended, or was never here")
        return await dropped.resume(socket, first)

    settings = await duplex.updated(duplex.default_settings(socket.worker.model), first.object("session"))
    async with socket.worker.open("duplex", **settings.options()) as session:
        call = duplex.DuplexClientEvents(duplex.DuplexServerEvents(Journal(socket), session, settings))
        call.seed(first.object("session"))
        kept = Resumable(call)
        call.outbox.emit("session.created", session=call.report(), session_id=call.id, **kept.keys())
        if waits:
            call.outbox.emit("session.updated", session=call.report())
        return await kept.run(resumable)
