"""Places a benchmark's calls, so that it need not know whether the model is in this process or behind a URL."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from antiphon.api.backend import Backend
from antiphon.model_defs.registry import find_model
from antiphon.scheduler.errors import Closed, InvalidInput, Unsupported
from antiphon.scheduler.events import Event, Samples
from antiphon.scheduler.inputs import Picture, PictureFormat
from antiphon.scheduler.session import Kind, SessionPlan

Result = TypeVar("Result")
Input = Samples | str | Picture  # audio is at the model's rate, and text is a whole request


class Call(NamedTuple):
    send: Callable[[Input], Awaitable[None]]
    events: AsyncIterator[Event]  # a failure comes as `Done`, or is raised


@dataclass(frozen=True, kw_only=True)
class Dial:
    """The settings of one call."""

    text: str | None = None  # the first request
    instructions: str | None = None
    voice: Path | None = None
    seed: int = 0
    max_seconds: float | None = None  # lets a runtime reserve less. The wire has no such field
    pictures_per_second: float | None = None  # that the caller shows. In this process only
    age_seconds: float | None = None  # it starts with the context of a call this old. In this process only


class Dialer(ABC):
    """Places calls to one model."""

    def __init__(self, name: str, generated: bool) -> None:
        self.name, self.model, self.generated = name, find_model(name), generated
        self.picture_format: PictureFormat | None = None  # if its callers can show pictures
        self.ages = False  # whether it takes `Dial.age_seconds`

    def run(self, calls: Coroutine[Any, Any, Result]) -> Result:
        """Runs the callers, on an event loop whose clock is the model's."""
        return asyncio.run(calls)

    def ending(self, length: float | None, probe: float) -> Dial:
        """Settings under which `probe` seconds are the end of a call of `length`, and pay for its long context."""
        if length is None:
            return Dial()
        if not self.ages:
            raise Unsupported("contexts can be filled only in this process, and for a model that listens as it speaks")
        if length < probe:
            raise InvalidInput(f"a call of {length:g} s is shorter than the probe of {probe:g} s")
        return Dial(max_seconds=length, age_seconds=length - probe)

    @abstractmethod
    def call(self, dial: Dial) -> AbstractAsyncContextManager[Call]:
        """Opens a live session. Raises AtCapacity if it is refused for want of room."""

    @abstractmethod
    def ticks(self) -> AbstractContextManager[list[float]]:
        """Yields a list which, after the block, holds the seconds of each batch run in it, if those are known."""


class Local(Dialer):
    """Places calls to a model in this process."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, backend.generated)
        self.backend = backend
        self.picture_format = backend.model.picture_format
        self.ages = backend.model.workload().full_seconds is not None

    @asynccontextmanager
    async def call(self, dial: Dial) -> AsyncIterator[Call]:
        async def send(piece: Input) -> None:
            with suppress(Closed):  # what is left to read says why
                if isinstance(piece, Picture):
                    session.send_note(piece)
                    return
                session.send(piece, self.model.input_rate)
                if isinstance(piece, str):
                    session.commit()

        def plan() -> SessionPlan:
            return self.backend.plan(self.backend.settings(live=True, **vars(dial)))

        async with self.backend.start(await asyncio.to_thread(plan), dial.text) as session:
            if dial.text and self.model.kind is Kind.SPEECH:
                session.commit()
            yield Call(send, session)

    @contextmanager
    def ticks(self) -> Iterator[list[float]]:
        ticks: list[float] = []
        self.backend.observe(lambda stage, rows, seconds: ticks.append(seconds))
        try:
            yield ticks
        finally:
            self.backend.observe(None)
