"""The ASGI app: its routes, and those of them that are about the server itself."""

import time
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

from antiphon.model_defs.base.settings import Settings
from antiphon.scheduler.errors import AntiphonError
from antiphon.server.context import Worker
from antiphon.server.errors import NotFound
from antiphon.server.protocols import moshi, transcriptions
from antiphon.server.protocols.live import route as live
from antiphon.server.protocols.realtime import browsers
from antiphon.server.protocols.realtime import route as realtime
from antiphon.server.protocols.speech import rest, websocket
from antiphon.server.transport.guards import Guards, error_response

PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "Cache-Control": "no-cache"}
_STARTED = int(time.time())


def make_app(worker: Worker, guarded: bool = True) -> Starlette:
    """Builds the app. It is not `guarded` on the socket that only the other workers can reach."""
    routes = [
        Route("/", _page),
        Mount("/page", StaticFiles(directory=PAGE)),
        Route("/health", _health),
        Route("/metrics", _metrics),
        Route("/v1/models", _models),
        Route("/v1/audio/speech", rest.create, methods=["POST"]),
        Route("/v1/audio/transcriptions", transcriptions.create, methods=["POST"]),
        Route("/v1/audio/voices", _voices),
        Route("/v1/realtime/client_secrets", browsers.create_secret, methods=["POST"]),
        Route("/v1/realtime/calls", browsers.create_call, methods=["POST"]),
        Route("/v1/realtime/calls/{call_id}/hangup", browsers.hang_up, methods=["POST"]),
        WebSocketRoute("/v1/live/sessions", live.converse),
        WebSocketRoute("/v1/audio/speech/stream", websocket.converse),
        WebSocketRoute("/v1/realtime", realtime.converse),
        WebSocketRoute("/v1/duplex", realtime.converse),
        WebSocketRoute("/api/chat", moshi.converse),
    ]
    guards = Middleware(
        Guards, worker, ("/", "/health", "/metrics"), for_secrets=("/v1/realtime", "/v1/realtime/calls")
    )
    failures = dict.fromkeys((AntiphonError, HTTPException, ClientDisconnect), _failure)
    app = Starlette(routes=routes, middleware=[guards] if guarded else [], exception_handlers=failures)
    app.state.worker = worker
    return app


async def _failure(connection: HTTPConnection, error: Exception) -> Response:
    if not isinstance(error, AntiphonError):
        error = NotFound(f"there is no route {connection.scope.get('method')} {connection.scope['path']}")
    return error_response(connection.app.state.worker, error)


async def _page(request: Request) -> Response:
    return FileResponse(PAGE / "index.html", headers=_PAGE_HEADERS)


async def _health(request: Request) -> Response:
    state = request.app.state.worker.engine.state
    return JSONResponse({"status": state}, 200 if state == "ready" else 503)


async def _metrics(request: Request) -> Response:
    return Response(await request.app.state.worker.supervisor.measure(), media_type=CONTENT_TYPE_LATEST)


async def _models(request: Request) -> Response:
    model = request.app.state.worker.engine.model
    entry = {"id": model.name, "object": "model", "created": _STARTED, "owned_by": "antiphon"}
    entry |= {"kind": model.kind.name.lower(), "voices": model.voices, "generated": model.generated}
    own = (name for name, each in model.settings.items() if not each.internal and name not in Settings.declared())
    entry |= {"takes": sorted(own), "clones": model.clones, "sees": bool(model.picture_format)}
    entry |= {"transcribes": model.transcribes, "live_sessions": model.limits.live_sessions}
    entry |= {"reads_aloud": model.reads_aloud, "dictates": bool(model.dictation)}
    return JSONResponse({"object": "list", "data": [entry]})


async def _voices(request: Request) -> Response:
    names = request.app.state.worker.engine.model.voices
    listed = [{"id": name, "object": "audio.voice", "name": name, "created_at": _STARTED} for name in names]
    return JSONResponse({"object": "list", "data": listed, "voices": names})  # as OpenAI lists, and as vllm-omni does
