"""Tells the dialects apart, and opens a session in each one's way."""

from starlette.websockets import WebSocket

from antiphon.server.errors import NotFound, ProtocolError
from antiphon.server.protocols.outbox import Outbox
from antiphon.server.protocols.realtime import duplex, transcription
from antiphon.server.protocols.realtime.client_events import ClientEvents
from antiphon.server.protocols.realtime.outbox import BetaOutbox, Journal
from antiphon.server.protocols.realtime.resume import Resumable
from antiphon.server.protocols.realtime.server_events import ServerEvents, error_event
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.transport.json_fields import JsonFields, as_json
from antiphon.server.transport.relay import relay_socket
from antiphon.server.transport.sockets import Socket, accepted

_YES = ("1", "true", "on")


async def converse(websocket: WebSocket) -> None:
    query, preset = websocket.query_params, JsonFields(websocket.scope.get("secret") or {})
    waits = query.get("autostart") == "0" or query.get("resume") in _YES
    implied = "1" if waits or websocket.scope["path"].endswith("/duplex") else "0"
    async with accepted(websocket, error_event) as socket:
        if "call_id" in query:
            await _join(socket, query["call_id"])
        elif query.get("intent") == "transcription" or preset.text("type") == "transcription":
            await _transcribe(Outbox(socket), preset)
        elif query.get("duplex", implied).lower() in _YES:
            await _duplex(socket, waits or "model" not in query, preset)
        else:
            beta = "realtime=v1" in websocket.headers.get("openai-beta", "")
            await _openai(BetaOutbox(socket) if beta else Outbox(socket), preset)


async def _openai(outbox: Outbox, preset: JsonFields) -> None:
    """Runs a call in OpenAI's dialect. The server speaks first, so the session opens with the defaults."""
    engine = outbox.socket.worker.engine
    settings = await RealtimeSettings(engine.model).updated(preset)
    async with engine.open("realtime", **settings.options()) as session:
        await _run(ClientEvents(ServerEvents(outbox, session, settings)))


async def _transcribe(outbox: Outbox, preset: JsonFields) -> None:
    engine = outbox.socket.worker.engine
    settings = await transcription.updated(transcription.default_settings(engine.dictation), preset)
    async with engine.open("transcription", **settings.options()) as session:
        out = transcription.TranscriptionServerEvents(outbox, session, settings)
        await _run(transcription.TranscriptionClientEvents(out))


async def _run(call: ClientEvents) -> None:
    call.outbox.emit("session.created", session=call.report())
    await call.run()


async def _join(socket: Socket, call_id: str) -> None:
    """Makes this socket a second controller of a WebRTC call."""
    if call := socket.worker.calls.get(call_id):
        await call.join(socket)
        return
    holder = socket.worker.peers.holder_of(call_id)
    if not (holder and await relay_socket(socket, holder, f"/v1/realtime?call_id={call_id}")):
        raise NotFound(f"there is no call {call_id!r}")


async def _duplex(socket: Socket, waits: bool, preset: JsonFields) -> None:
    first = await socket.receive(opening=True) if waits else JsonFields({"type": "session.update"})
    if first.required("type", first.choice("type", ("session.update", "session.resume"))) == "session.resume":
        return await _resume(socket, first)
    engine = socket.worker.engine
    settings = await duplex.default_settings(engine.model).updated(preset)
    settings = await duplex.updated(settings, first.object("session"))
    async with engine.open("duplex", **settings.options()) as session:
        call = duplex.DuplexClientEvents(duplex.DuplexServerEvents(Journal(socket), session, settings))
        call.seed(first.object("session"))
        del first, settings  # either may hold a recording, which the call can replace
        kept = Resumable(call)
        call.outbox.emit("session.created", session=call.report(), session_id=call.id, **kept.keys())
        if waits:
            call.outbox.emit("session.updated", session=call.report())
        return await kept.run(socket.worker.resumable)


async def _resume(socket: Socket, event: JsonFields) -> None:
    worker, call_id = socket.worker, event.text("session_id") or ""
    if not worker.config.resumes:
        raise ProtocolError("unsupported_session_resume", "this server does not resume sessions")
    if dropped := worker.resumable.get(call_id):
        await dropped.resume(socket, event)
        return
    holder = worker.peers.holder_of(call_id)
    if not (holder and await relay_socket(socket, holder, "/v1/duplex?resume=1", as_json(event.values))):
        raise ProtocolError("session_resume_expired", "that session has ended, or was never here")
