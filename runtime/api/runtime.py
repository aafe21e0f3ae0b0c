"""`Runtime`: the public handle on a loaded model."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from numpy.typing import NDArray

from antiphon.api.backend import Backend, Source, Stats
from antiphon.api.session import Session
from antiphon.model_defs.base.model import Model
from antiphon.model_defs.registry import DEFAULT_MODEL
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.limits import Limits


class Runtime:
    """A loaded model and its engine, on which sessions are opened. docs/reference/api.md has the arguments."""

    def __init__(
        self,
        model: str | type[Model] = DEFAULT_MODEL,
        *,
        weights: Source | Mapping[str, Source] | None = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        limits: Limits | None = None,
        kv_cache: str | None = None,
        attention: str | None = None,
        eager: bool | None = None,
        unchecked: bool | None = None,
        options: Mapping[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        self._backend = Backend(
            model,
            weights=weights,
            device=device,
            precision=precision,
            limits=limits,
            kv_cache=kv_cache,
            attention=attention,
            eager=eager,
            unchecked=unchecked,
            options=options,
            threads=threads,
        )

    @property
    def limits(self) -> Limits:
        """The limits in force, with the numbers of sessions filled in."""
        return self._backend.limits

    def open(
        self,
        *,
        text: str | None = None,
        instructions: str | None = None,
        voice: Source | tuple[NDArray[Any], int] | None = None,
        audio: bool = True,
        live: bool = False,
        listen_first: int = 0,
        pin_prompt: bool = False,
        chunk_frames: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        max_seconds: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        audio_temperature: float | None = None,
        audio_top_k: int | None = None,
        on_finish: Callable[[Session], object] | None = None,
        **others: Any,
    ) -> Session:
        """Starts a session, or raises AtCapacity at once. A setting that the model lacks is refused by name.

        A model declares its settings in its `settings_type`. Any that this signature does not name arrive in `others`.
        """
        named = {name: value for name, value in locals().items() if name not in ("self", "on_finish", "others")}
        backend = self._backend
        public = {name for name, each in backend.model.settings_type.declared().items() if not each.internal}
        if unknown := others.keys() - public:
            raise Unsupported(f"{backend.name} does not support the setting {', '.join(sorted(unknown))}")
        if on_finish is not None and (not callable(on_finish) or inspect.iscoroutinefunction(on_finish)):
            raise InvalidInput(f"on_finish must be a plain function, as it runs on a thread, not {on_finish!r}")
        return Session(backend, backend.engine, backend.plan(backend.settings(**named, **others)), text, on_finish)

    async def aopen(self, **settings: Any) -> Session:
        """Like `open`, but off the event loop, as the first use of a voice loads it."""

        def close_unwanted(opened: asyncio.Future[Session]) -> None:
            if not opened.cancelled() and not opened.exception():
                opened.result()._ask_to_close()

        opening = asyncio.ensure_future(asyncio.to_thread(self.open, **settings))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(close_unwanted)
            raise

    def stats(self) -> Stats:
        return self._backend.stats()

    def close(self) -> None:
        """Closes every session and stops the engine."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)
