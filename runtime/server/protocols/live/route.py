"""Starts a Live session from its `session.start`, and ends it."""

import time

from starlette.websockets import WebSocket

from antiphon.scheduler.errors import AntiphonError, InvalidInput, Unsupported
from antiphon.scheduler.session import Kind
from antiphon.server.errors import Idle, code_of, openai_error
from antiphon.server.protocols.live.client_events import LiveClientEvents
from antiphon.server.protocols.live.server_events import FrameOutput, TurnOutput
from antiphon.server.protocols.live.settings import LiveSettings
from antiphon.server.protocols.outbox import Json, Outbox, new_id
from antiphon.server.tasks import until_first
from antiphon.server.transport.sockets import Socket, accepted


async def converse(websocket: WebSocket) -> None:
    async with accepted(websocket, _error) as socket:
        model = socket.worker.engine.model
        if model.kind is Kind.SPEECH:
            raise Unsupported(f"Live serves models that listen, and {model.name} does not: use /v1/audio/speech")
        event_id, settings = await _first_event(socket)
        socket.sending_is_activity = False  # silence goes out for ever
        async with socket.worker.engine.open("live", **settings.options()) as session:
            outbox, started = Outbox(socket), time.monotonic()
            out = (FrameOutput if model.kind is Kind.FRAME else TurnOutput)(outbox, session, settings)
            call = LiveClientEvents(out, settings)
            outbox.emit("session.started", session=call.report(), client_event_id=event_id)
            try:
                await until_first(call.run(), out.run(), session.raise_once_aborted())
                reason = "close_requested"
            except Idle as error:
                socket.worker.metrics.refusals.labels(code_of(error)).inc()
                reason = "expired"
        usage = {"seconds": round(time.monotonic() - started, 3)}
        outbox.emit("session.closed", reason=reason, session=call.report(), usage=usage, client_event_id=call.closed_by)


async def _first_event(socket: Socket) -> tuple[str | None, LiveSettings]:
    event = await socket.receive(opening=True)
    if event.text("type") != "session.start":
        raise InvalidInput("the first event must be session.start")
    worker = socket.worker
    return event.text("event_id"), LiveSettings.of(
        worker.engine.model, event.object("session"), worker.config.instructions
    )


def _error(error: AntiphonError) -> Json:
    return {"type": "error", "event_id": new_id("event"), "error": openai_error(error)}
