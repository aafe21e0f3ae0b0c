"""The HTTP routes that a page's call needs: client secrets, and the start and end of a WebRTC call."""

import time
from importlib import import_module
from importlib.util import find_spec

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.server.context import Worker
from antiphon.server.errors import NotFound
from antiphon.server.protocols.outbox import new_id
from antiphon.server.protocols.realtime import transcription
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.tasks import in_thread
from antiphon.server.transport.bodies import read_body, read_form, read_json, text_fields
from antiphon.server.transport.client_secrets import mint
from antiphon.server.transport.json_fields import JsonFields, parse_large
from antiphon.server.transport.relay import relay_post

SECRET_SECONDS = 600
OFFER_CHARACTERS = 2**16


async def create_secret(request: Request) -> Response:
    worker: Worker = request.app.state.worker
    fields = await read_json(request, optional=True)
    lifetime, session = fields.object("expires_after"), fields.object("session")
    lifetime.choice("anchor", ("created_at",))
    expires_at = int(time.time()) + (lifetime.number("seconds", least=10, most=7200, whole=True) or SECRET_SECONDS)
    fields.value("session", worker.engine.model.limits.input_characters)
    secret = mint(worker.config.signing_key, session.values, expires_at)
    if session.choice("type", ("realtime", "transcription")) == "transcription":
        defaults = transcription.default_settings(worker.engine.dictation)
        report = transcription.report(await transcription.updated(defaults, session))
    else:
        report = (await RealtimeSettings(worker.engine.model).updated(session)).report(
            False, worker.config.instructions
        )
    answer = {"value": secret, "expires_at": expires_at, "session": {"id": new_id("sess")} | report}
    return JSONResponse(answer, headers={"Cache-Control": "no-store"})


async def create_call(request: Request) -> Response:
    worker: Worker = request.app.state.worker
    if not find_spec("aiortc"):
        raise Unsupported("WebRTC needs aiortc: install antiphon with its `webrtc` extra")
    sessions = [JsonFields(request.scope.get("secret") or {})]
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        form = await read_form(request)
        sessions += [await parse_large(data, worker.config.limits) for data in form.get("session", [])[-1:]]
    else:
        form = {"sdp": [bytes(await read_body(request))]}
    if not (offer := text_fields(form, "sdp").text("sdp", OFFER_CHARACTERS)):
        raise InvalidInput("the request holds no SDP offer")
    await in_thread(None, import_module, f"{__package__}.webrtc")  # slow, and most servers never need it
    from antiphon.server.protocols.realtime.webrtc import answer_call

    call_id, answer = await answer_call(worker, offer, sessions)
    return Response(answer, 201, {"Location": f"/v1/realtime/calls/{call_id}"}, "application/sdp")


async def hang_up(request: Request) -> Response:
    worker: Worker = request.app.state.worker
    if call := worker.calls.get(call_id := request.path_params["call_id"]):
        call.hang_up()
        return Response()
    holder = worker.peers.holder_of(call_id)
    if answer := holder and await relay_post(holder, f"/v1/realtime/calls/{call_id}/hangup"):
        return answer
    raise NotFound(f"there is no call {call_id!r}")
