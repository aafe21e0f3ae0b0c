"""A request's body, read within the limits on size, time and memory."""

import asyncio
from contextlib import suppress
from io import BytesIO
from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from antiphon.scheduler.errors import AntiphonError, InvalidInput
from antiphon.server.context import Worker
from antiphon.server.errors import Idle
from antiphon.server.tasks import BULK_THREADS, in_thread
from antiphon.server.transport.json_fields import QUICK_BYTES, JsonFields, check_size, parse, parse_large

LEAST_BYTES_PER_SECOND = 2**16  # of a body, once it has had `opening_seconds`
MOST_PARTS = 256


class _Upload:
    def __init__(self, worker: Worker) -> None:
        self._limits, self._account = worker.config.limits, worker.ledger.account(self._give_way)
        self._ledger = worker.ledger
        self._refusal: AntiphonError | None = None
        self._body = bytearray()

    async def read(self, request: Request) -> bytearray:
        now, patience = asyncio.get_running_loop().time, self._limits.opening_seconds
        started, length = now(), request.headers.get("content-length", "")
        check_size(int(length[:20]) if length.isdecimal() else 0, self._limits)
        try:
            async with asyncio.timeout(patience) as self._deadline:
                async for chunk in request.stream():
                    self._body += chunk
                    check_size(len(self._body), self._limits)
                    if self._refusal:
                        break
                    self._deadline.reschedule(patience + min(now(), started + len(self._body) / LEAST_BYTES_PER_SECOND))
                    self._account.set(len(self._body))
                    await asyncio.sleep(self._ledger.bulk_wait(len(chunk), len(self._body)))
        except TimeoutError:
            cause = f"stalled for {patience:g} s, or came more slowly than {LEAST_BYTES_PER_SECOND:,} bytes a second"
            self._refusal = self._refusal or Idle(f"the request's body {cause} (limit: opening_seconds)")
        finally:
            self._account.set(0)
        if self._refusal:
            raise type(self._refusal)(*self._refusal.args)
        return self._body

    async def read_parts(self, request: Request, boundary: bytes) -> dict[str, list[bytes]]:
        body = await self.read(request)
        self._account.set(len(body))  # while it waits for a thread
        try:
            return await in_thread(BULK_THREADS, _parts, body, boundary)
        finally:
            self._account.set(0)

    def _give_way(self, error: AntiphonError) -> None:
        self._refusal, self._body = error, bytearray()
        with suppress(RuntimeError):  # it has just run out
            self._deadline.reschedule(0)


async def read_body(request: Request) -> bytearray:
    return await _Upload(request.app.state.worker).read(request)


async def read_json(request: Request, optional: bool = False) -> JsonFields:
    body, limits = await read_body(request), request.app.state.worker.config.limits
    if optional and not body:
        return JsonFields({})
    return parse(body, limits) if len(body) < QUICK_BYTES else await parse_large(body, limits)


async def read_form(request: Request) -> dict[str, list[bytes]]:
    """The parts of a multipart body, by name."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidInput("the body must be multipart/form-data")
    return await _Upload(request.app.state.worker).read_parts(request, options[b"boundary"])


def text_fields(form: dict[str, list[bytes]], *names: str) -> JsonFields:
    """These parts of a form as strings. One that was given twice has its last value."""
    return JsonFields({name: form[name][-1].decode(errors="replace") for name in names if name in form})


def _parts(body: bytearray, boundary: bytes) -> dict[str, list[bytes]]:
    parts: dict[str, list[bytes]] = {}

    def add(name: bytes | None, data: bytes) -> None:
        parts.setdefault((name or b"").decode(errors="replace"), []).append(data)

    def on_file(file: Any) -> None:
        buffer: BytesIO = file.file_object
        add(file.field_name, buffer.getvalue())
        buffer.truncate(0)  # the parser refers to itself, and would keep the bytes until a collection

    try:
        if body.count(b"\r\n--" + boundary) > MOST_PARTS:
            raise InvalidInput(f"a form may have at most {MOST_PARTS} parts")
        parser = FormParser(
            "multipart/form-data",
            lambda field: add(field.field_name, field.value or b""),
            on_file,
            boundary=boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body) + 1},
        )
        parser.write(bytes(body))
        parser.finalize()
    except FormParserError as error:
        raise InvalidInput(f"the form cannot be read: {error}") from None
    whole = dict(parts)
    parts.clear()
    return whole
