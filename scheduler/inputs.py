"""A session's input: pieces of audio and text, cut into requests by commits."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy import concatenate, ndarray, uint8
from numpy.typing import NDArray

from antiphon.scheduler.errors import AntiphonError, Closed, QueueFull
from antiphon.scheduler.events import Samples, TurnReport
from antiphon.scheduler.limits import Limits

MOST_REQUESTS = 10_000  # waiting: even an empty one takes memory
MOST_PICTURE_ASPECT = 8  # a picture's long side over its short one
_SPLIT = ". A piece this long never will: split it"


class Note:
    """A message from the server to the model, in order with the caller's input. It takes queue room as text does."""

    def __len__(self) -> int:
        return 1


@dataclass(frozen=True)
class ToolResult(Note):
    """The caller's reply to a `ToolCall`."""

    call_id: str
    json: str
    respond: bool = False  # the model should answer now, though no commit follows

    def __len__(self) -> int:
        return len(self.call_id) + len(self.json)


class PictureFormat(NamedTuple):
    """How a model wants its pictures: about `side` squared pixels in their own proportions, in whole patches."""

    side: int
    patch: int

    def size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height to which a picture is resized."""
        ratio = width / height
        height = int(self.side / math.sqrt(ratio))
        across, down = (max(1, round(pixels / self.patch)) for pixels in (int(height * ratio), height))
        return across * self.patch, down * self.patch


@dataclass(frozen=True, eq=False)
class Picture(Note):
    """A picture for the model, already in its `PictureFormat`."""

    pixels: NDArray[uint8]  # [height, width, 3]
    lead_samples: int = 0  # of audio that was sent before it, but is still in a resampler and so comes after it


Piece = Samples | str | Note  # the end of each piece of text is a segment stop


@dataclass(eq=False, slots=True)
class Request:
    """The input up to one commit, and how much of its response reached the caller."""

    pieces: deque[tuple[Piece, float]] = field(default_factory=deque)  # each with its time of arrival
    committed: bool = False
    cancelled: bool = False
    start_seconds: float = 0.0  # where its response begins in the session's sent audio
    sent_seconds: float = 0.0
    sent_characters: int = 0
    truncated_seconds: float = math.inf  # where the caller says that it stopped playing the response
    tag: object = None  # the caller's own, from a commit that insists on a response
    report: TurnReport | None = None  # for its `ResponseEnd`
    error: AntiphonError | None = None


class InputQueue:
    """A session's bounded queue of input, which only the sentinel ends."""

    def __init__(self, limits: Limits, rate: int) -> None:
        self.rate = rate
        self.requests: deque[Request] = deque()  # from their first piece until the caller has read their end
        self.unclaimed: deque[Request] = deque()  # those that the model has not come to yet
        self.ended = False
        self.samples = 0
        self.characters = 0
        self.pictures = 0
        self.arrived = 0.0  # when the piece that was taken last had been sent
        self._limits = limits

    def check_open(self) -> None:
        if self.ended:
            raise Closed("the session takes no more input: it has had its sentinel, or has ended")

    def check_room(self, seconds: float = 0.0, characters: int = 0, pictures: int = 0) -> None:
        if len(self.unclaimed) >= MOST_REQUESTS and self.unclaimed[-1].committed:
            raise QueueFull(f"{MOST_REQUESTS:,} requests are already waiting")
        if self.pictures + pictures > self._limits.input_pictures:
            raise QueueFull(f"{self.pictures} pictures are already queued (limit: input_pictures)")
        queued, most = self.samples / self.rate, self._limits.input_seconds
        if seconds and queued + seconds > most + 1e-9:
            raise QueueFull(
                f"{seconds:.6g} s of audio do not fit: {queued:.6g} s of at most {most:g} s are queued"
                + (_SPLIT if seconds > most else "")
            )
        queued, most = self.characters, self._limits.input_characters
        if queued + characters > most:
            raise QueueFull(
                f"{characters:,} characters do not fit: {queued:,} of at most {most:,} are queued"
                + (_SPLIT if characters > most else "")
            )

    def put(self, piece: Piece, now: float) -> None:
        if not self.requests or self.requests[-1].committed:
            self.requests.append(Request())
            self.unclaimed.append(self.requests[-1])
        if len(piece):
            self.requests[-1].pieces.append((piece, now))
            self._count(piece, 1)

    def take(self, request: Request, joined: bool = False) -> Piece:
        """The request's next segment of text, or at most a second of its audio: if `joined`, all that is waiting."""
        piece, self.arrived = request.pieces.popleft()
        if joined and request.pieces and isinstance(piece, ndarray):
            parts, size = [piece], len(piece)
            while (
                request.pieces and isinstance(more := request.pieces[0][0], ndarray) and size + len(more) <= self.rate
            ):
                parts.append(more)
                size, self.arrived = size + len(more), request.pieces.popleft()[1]
            piece = concatenate(parts) if len(parts) > 1 else piece
        if isinstance(piece, ndarray) and len(piece) > self.rate:
            request.pieces.appendleft((piece[self.rate :], self.arrived))
            piece = piece[: self.rate]
        self._count(piece, -1)
        return piece

    def discard(self, request: Request) -> None:
        while request.pieces:
            self._count(request.pieces.pop()[0], -1)
        request.committed = True

    def split(self, request: Request) -> Request:
        """Makes what has been taken from `request` so far a committed request of its own."""
        earlier = Request(committed=True, cancelled=request.cancelled)
        self.requests.insert(self.requests.index(request), earlier)
        return earlier

    def forget(self, request: Request) -> None:
        """Drops a request that has been taken whole, and whose response went out under one split from it."""
        self.requests.remove(request)

    def oldest_audio(self) -> float:
        """When the audio that has waited longest arrived."""
        times = (at for request in self.requests for piece, at in request.pieces if isinstance(piece, ndarray))
        return next(times, math.inf)

    def _count(self, piece: Piece, sign: int) -> None:
        if isinstance(piece, ndarray):
            self.samples += sign * len(piece)
        elif isinstance(piece, Picture):
            self.pictures += sign
        else:
            self.characters += sign * len(piece)
