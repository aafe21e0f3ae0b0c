"""A thinker that is another server, with OpenAI's chat API. Its requests run on a thread beside the engine's."""

import asyncio
import json
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from antiphon.model_defs.cascade.settings import CascadeOptions
from antiphon.model_defs.cascade.thinker import MOST_CONTEXT_TOKENS, REPLY_TOKENS
from antiphon.model_defs.cascade.writing import Brief, Deliver, SpeechFilter, Writing, next_turn
from antiphon.scheduler.errors import InvalidInput, ModelError
from antiphon.scheduler.events import Reason
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import SessionCore

TOKEN_CHARACTERS = 4  # in English, for a tokenizer that is not at hand
MOST_REPLY_CHARACTERS = 4 * 2**20  # of a reply's events
ERROR_CHARACTERS = 300

Json = dict[str, Any]

log = logging.getLogger("antiphon")


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


class ChatServer:
    """The server at `url`, which ends where `/chat/completions` would begin."""

    def __init__(self, url: str, options: CascadeOptions, limits: Limits) -> None:
        import httpx

        self.context_tokens = limits.context_tokens or MOST_CONTEXT_TOKENS
        self.extra = json.loads(options.thinker_extra or "{}")
        if not isinstance(self.extra, dict):
            raise InvalidInput("thinker_extra must be a mapping of a request's fields")
        self.fields = {"model": options.thinker_model, "max_tokens": limits.reply_tokens or REPLY_TOKENS}
        self._key, self._patience = (
            options.thinker_key or os.environ.get("ANTIPHON_THINKER_KEY"),
            options.thinker_timeout,
        )
        if self._key and not (self._key.isascii() and self._key.isprintable() and self._key == self._key.strip()):
            raise InvalidInput("the thinker's key must be printable ASCII, with no space at either end")
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"the thinker's URL is not valid: {error}") from None
        self._url = base.copy_with(path=base.path.rstrip("/") + "/chat/completions")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._client = httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits())
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=[loop, self._client], name="antiphon-thinker", daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False

    def stream(self, body: Json, take: Callable[[Json], None]) -> Future[None]:
        """Starts a request, and gives each chunk to `take` on another thread. Cancelling the result closes it."""
        return asyncio.run_coroutine_threadsafe(self._stream(body, take), self._loop)

    async def _stream(self, body: Json, take: Callable[[Json], None]) -> None:
        import httpx

        try:
            async with (
                asyncio.timeout(self._patience) as limit,
                self._client.stream("POST", self._url, json=body) as reply,
            ):
                if not reply.is_success:
                    detail = (await anext(reply.aiter_text(), "")).strip()
                    raise self.failure(f"answered {reply.status_code}: {detail}")
                characters = 0
                async for line in reply.aiter_lines():
                    if (characters := characters + len(line)) > MOST_REPLY_CHARACTERS:
                        raise self.failure(f"sent more than {MOST_REPLY_CHARACTERS:,} characters")
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        take(json.loads(data))
                        limit.reschedule(self._loop.time() + self._patience)
        except TimeoutError:
            raise self.failure(f"sent nothing for {self._patience:g} s (option: thinker_timeout)") from None
        except (httpx.HTTPError, ValueError, RecursionError) as error:
            raise self.failure(f"failed: {type(error).__name__}: {error}") from None

    def failure(self, what: str) -> ModelError:
        """An error that callers may see, so it holds neither the URL nor the key."""
        what = what.replace(self._key, "[key]") if self._key else what
        log.warning("the thinker's server %s", what := " ".join(what.split())[:ERROR_CHARACTERS])
        return ModelError(f"the thinker's server {what}")


def _run(loop: asyncio.AbstractEventLoop, client: Any) -> None:
    loop.run_forever()
    loop.run_until_complete(client.aclose())
    loop.close()


class RemoteChat:
    """A chat server's `Writer`."""

    def __init__(self, s: SessionCore, server: ChatServer) -> None:
        self._s, self._server = s, server

    async def follow(self, brief: Brief) -> None:
        self._brief = brief

    async def write(self, writing: Writing, deliver: Deliver) -> Reason:
        s, chunks, reply, speech = self._s, deque[Json](), _Reply(writing), SpeechFilter(self._brief.call_openers)

        def take(chunk: Json) -> None:
            chunks.append(chunk)
            s.wake()

        request = s.spawn(self._finish(future := self._server.stream(self._body(writing), take)))
        try:
            while await s.more(chunks, request):
                text = reply.add(chunks.popleft())
                await deliver(speech.feed(text))
                await s.spend(1 + len(text))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._server.failure(f"sent a chunk that cannot be used: {error}") from None
        finally:
            future.cancel()
        if request.result:
            raise request.result
        if not reply.finish_reason:
            raise self._server.failure("ended its stream in mid-reply, or sent no stream")
        await deliver(speech.flush())
        if reply.finish_reason == "length":
            return Reason.CAPPED
        if self._brief.must_call and not reply.calls:
            raise self._server.failure("called no tool, though one was required: its template may have none")
        writing.calls = [self._checked(*call) for call in reply.calls.values()]
        return Reason.COMPLETE

    async def _finish(self, future: Future[None]) -> ModelError | None:
        try:
            await self._s.result(future)
        except ModelError as error:
            return error
        return None

    def _checked(self, name: str, arguments: str) -> tuple[str, str]:
        if name not in self._brief.allowed:
            raise self._server.failure(f"called {name!r}, which is no tool that it may call")
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(arguments or "{}"), dict):
                return name, arguments or "{}"
        raise self._server.failure(f"called {name} with arguments that are no JSON object")

    def _body(self, writing: Writing) -> Json:
        brief, messages = self._brief, writing.messages
        most = TOKEN_CHARACTERS * self._server.context_tokens

        def characters() -> int:
            return sum(message.characters for message in messages[writing.dropped :])

        if characters() > most:  # half goes at once, so that the server's cache of the rest lasts a while
            while characters() > most // 2 and (start := next_turn(messages, writing.dropped)) > writing.dropped:
                writing.dropped = start
        if characters() > most:  # the last turn alone is too long, so its messages lose their starts
            share = max(1, most // len(messages[writing.dropped :]))
            messages = [message._replace(content=message.content[-share:]) for message in messages]
        body: Json = {
            "messages": [
                each.as_json() for each in (*brief.system(writing.instructions), *messages[writing.dropped :])
            ],
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": brief.sampling.temperature,
            "top_p": brief.sampling.top_p,
        }
        if brief.tools:  # one that must be called is offered alone, as not every server takes its name
            offered = [tool for tool in brief.tools if tool["name"] in brief.allowed] or brief.tools
            body["tools"] = [{"type": "function", "function": tool} for tool in offered]
            body["tool_choice"] = "required" if brief.must_call else "auto" if brief.allowed else "none"
        body |= self._server.fields
        body["max_tokens"] = min(body["max_tokens"], brief.reply_tokens or body["max_tokens"])
        return {key: value for key, value in (body | self._server.extra).items() if value is not None}


class _Reply:
    """Gathers the chunks of one streamed completion."""

    def __init__(self, writing: Writing) -> None:
        self.finish_reason: str | None = None
        self.calls: dict[object, tuple[str, str]] = {}  # the name and arguments so far, by index
        self._report = writing.report

    def add(self, chunk: Json) -> str:
        """Takes a chunk, and returns its text."""
        if error := chunk.get("error"):
            raise ValueError(error.get("message", error) if isinstance(error, dict) else error)
        text, report = "", self._report
        for choice in (chunk.get("choices") or [])[:1]:
            delta, self.finish_reason = choice.get("delta") or {}, choice.get("finish_reason") or self.finish_reason
            text += delta.get("content") or ""
            for call in delta.get("tool_calls") or ():
                index, new = call.get("index", len(self.calls)), call.get("function") or {}
                name, arguments = self.calls.get(index, ("", ""))
                self.calls[index] = name + (new.get("name") or ""), arguments + (new.get("arguments") or "")
            report.output_tokens += bool(text or delta.get("tool_calls"))  # until the server gives its own count
        if usage := chunk.get("usage"):
            report.input_tokens, report.output_tokens = (
                int(usage.get(f"{n}_tokens") or 0) for n in ("prompt", "completion")
            )
            report.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        return text.encode(errors="replace").decode()
