"""The ASGI app: its routes, and those of them that are about the server itself."""

import time
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

from antiphon.model_defs.base.settings import Settings
from antiphon.scheduler.errors import AntiphonError
from antiphon.server.errors import NotFound
from antiphon.server.protocols import moshi
from antiphon.server.protocols.realtime import route as realtime
from antiphon.server.protocols.speech import rest, websocket
from antiphon.server.transport.guards import Guards, error_response
from antiphon.server.worker.client import WorkerClient

PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "Cache-Control": "no-cache"}
_STARTED = int(time.time())


def make_app(worker: WorkerClient) -> Starlette:
    """Builds the app. The caller keeps `worker.running()` around it."""
    routes = [
        Route("/", _page),
        Mount("/page", StaticFiles(directory=PAGE)),
        Route("/health", _health),
        Route("/metrics", _metrics),
        Route("/v1/models", _models),
        Route("/v1/audio/speech", rest.create, methods=["POST"]),
        WebSocketRoute("/v1/audio/speech/stream", websocket.converse),
        WebSocketRoute("/v1/realtime", realtime.converse),
        WebSocketRoute("/v1/duplex", realtime.converse),
        WebSocketRoute("/api/chat", moshi.converse),
    ]
    middleware = [
        Middleware(CORSMiddleware, allow_origins=worker.config.origins, allow_methods=["*"], allow_headers=["*"]),
        Middleware(Guards, worker, public=("/", "/health", "/metrics")),
    ]
    failures = dict.fromkeys((AntiphonError, HTTPException, ClientDisconnect), _failure)
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=failures)
    app.state.worker, app.state.resumable = worker, {}
    return app


async def _failure(connection: HTTPConnection, error: Exception) -> Response:
    if not isinstance(error, AntiphonError):
        error = NotFound(f"there is no route {connection.scope.get('method')} {connection.scope['path']}")
    return error_response(connection.app.state.worker, error)


async def _page(request: Request) -> Response:
    return FileResponse(PAGE / "index.html", headers=_PAGE_HEADERS)


async def _health(request: Request) -> Response:
    state = request.app.state.worker.state
    return JSONResponse({"status": state}, 200 if state == "ready" else 503)


async def _metrics(request: Request) -> Response:
    return Response(await request.app.state.worker.measure(), media_type=CONTENT_TYPE_LATEST)


async def _models(request: Request) -> Response:
    model = request.app.state.worker.model
    entry = {"id": model.name, "object": "model", "created": _STARTED, "owned_by": "antiphon"}
    entry |= {"kind": model.kind.name.lower(), "voices": model.voices, "generated": model.generated}
    own = (name for name, each in model.settings.items() if not each.internal and name not in Settings.declared())
    entry |= {"takes": sorted(own), "clones": model.clones, "sees": bool(model.picture_format)}
    entry |= {"transcribes": model.transcribes}
    return JSONResponse({"object": "list", "data": [entry]})
