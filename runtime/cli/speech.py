"""`antiphon talk` and `antiphon say`."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from antiphon.audio.files import closing_output, read_audio, wav_writer
from antiphon.audio.sound_card import SoundCard
from antiphon.cli.model_arguments import runtime_arguments
from antiphon.cli.progress import progress
from antiphon.model_defs.registry import DEFAULT_MODEL, find_model
from antiphon.model_defs.text.decoding import read_text
from antiphon.pictures import MOST_BYTES, require_sight
from antiphon.scheduler.errors import Closed, InvalidInput, QueueFull, Unsupported
from antiphon.scheduler.events import Audio, Done, Event, Heard, Reason, ResponseEnd, Samples, Text
from antiphon.scheduler.limits import Limits
from antiphon.scheduler.session import Kind

if TYPE_CHECKING:
    from antiphon.api.backend import Backend
    from antiphon.api.session import Session

Piece = tuple[Samples, int] | tuple[str, None] | NDArray[np.uint8]  # audio, text or a picture
Write = Callable[[Samples, int], None]

TEXT_PIECE = 4096  # characters
RETRY_SECONDS = 0.05
TAIL_SECONDS = 10
SILENT_FILE_RATE = 22_050

log = logging.getLogger("antiphon")


@dataclass
class _Report:
    heard: str = ""
    reply: str = ""
    first_audio_ms: float | None = None
    audio_seconds: float = 0.0


def talk(arguments: Namespace) -> None:
    if arguments.mic:
        _talk_live(arguments)
        return
    pieces: Iterator[Piece] = _text_pieces([arguments.text])
    if arguments.input is not None:
        from antiphon.cli.video import has_video, read_video

        path = Path("/dev/stdin" if arguments.input == "-" else arguments.input)
        watched = find_model(arguments.model).sees and arguments.input != "-" and has_video(path)
        blocks = read_video(path) if watched else read_audio(path)
        pieces = chain([next(blocks)], blocks)  # a bad file fails before the model is loaded
    report = _run(arguments, pieces, answers=True)
    if not find_model(arguments.model).writes:
        _print(arguments, report)
        return
    if not report.reply.strip():
        print("antiphon: there was no answer: the model heard no speech, or chose to go on listening", file=sys.stderr)
    _print(arguments, report, f"heard: {report.heard}" if report.heard else "", f"reply: {report.reply}")


def say(arguments: Namespace) -> None:
    said: list[str] = []

    def texts() -> Iterator[str]:
        # Not sys.stdin: Python cannot exit while a thread is waiting on that.
        for text in read_text(open(0, "rb", closefd=False)) if arguments.text == "-" else [arguments.text]:  # noqa: SIM115
            if arguments.json:
                said.append(text)
            yield text

    report = _run(arguments, _text_pieces(texts()), answers=False)
    report.reply = "".join(said).strip()
    _print(arguments, report)


def _run(arguments: Namespace, pieces: Iterator[Piece], answers: bool) -> _Report:
    arguments.output = arguments.output or arguments.default_output
    report = _Report()
    with (
        _output(arguments) as write,
        _load(arguments, answers) as backend,
        nullcontext() if arguments.text == "-" and os.isatty(0) else progress(),  # it would draw over the typing
        _open(backend, arguments) as session,
    ):
        if not backend.model.picture_format:  # it was loaded without its vision, and only hears a video
            pieces = (piece for piece in pieces if isinstance(piece, tuple))
        if backend.model.kind is Kind.FRAME:  # it speaks only for as long as it is given audio
            pieces = chain(pieces, _silence(TAIL_SECONDS if arguments.tail is None else arguments.tail))
        feeder = _Feeder(session, pieces)
        feeder.start()
        for event in session:
            if isinstance(event, Audio) and report.first_audio_ms is None:
                report.first_audio_ms = round((time.perf_counter() - feeder.first_send) * 1000, 1)
            _note(event, report, write)
        if feeder.error:
            raise feeder.error
    return report


def _talk_live(arguments: Namespace) -> None:
    card, report = SoundCard(), _Report()
    with (
        _output(arguments) if arguments.output else nullcontext(None) as write,
        _load(arguments, answers=True) as backend,
        _open(backend, arguments, live=True) as session,
        card.connected(session),
        suppress(KeyboardInterrupt),
    ):
        print("Listening. Ctrl-C ends the call.", file=sys.stderr)
        for event in session:
            card.play(event)
            _note(event, report, write, live=True)
            if isinstance(event, Heard | Text):
                print("you:" if isinstance(event, Heard) else "    ", _plain(event.text), file=sys.stderr)
    _print(arguments, report)


class _Feeder(threading.Thread):
    """Sends the input as room appears, while the main thread reads."""

    def __init__(self, session: Session, pieces: Iterator[Piece]) -> None:
        super().__init__(daemon=True)
        self.first_send = 0.0
        self.error: Exception | None = None
        self._session, self._pieces = session, pieces

    def run(self) -> None:
        seconds = 0.0
        try:
            for piece in self._pieces:
                self.first_send = self.first_send or time.perf_counter()
                while not self._sent(piece):
                    time.sleep(RETRY_SECONDS)
                if isinstance(piece, tuple) and piece[1]:
                    log.info("listening: %.0f s read", seconds := seconds + len(piece[0]) / piece[1])
            self._session.send(None)
        except Closed:  # its Done says why
            pass
        except Exception as error:
            self.error = error
            self._session.close()

    def _sent(self, piece: Piece) -> bool:
        try:
            if isinstance(piece, tuple):
                self._session.send(*piece)
            else:
                self._session.show(piece)
        except QueueFull:
            return False
        return True


def _text_pieces(texts: Iterable[str]) -> Iterator[Piece]:
    return ((text[start : start + TEXT_PIECE], None) for text in texts for start in range(0, len(text), TEXT_PIECE))


def _silence(seconds: float) -> Iterator[Piece]:
    count = round(seconds * SILENT_FILE_RATE)
    for start in range(0, count, SILENT_FILE_RATE):
        yield np.zeros(min(SILENT_FILE_RATE, count - start), np.float32), SILENT_FILE_RATE


def _note(event: Event, report: _Report, write: Write | None, live: bool = False) -> None:
    match event:
        case Audio():
            report.audio_seconds += len(event.samples) / event.rate
            log.info("speaking: %.0f s", report.audio_seconds)
            if write:
                write(event.samples, event.rate)
        case Heard():
            report.heard = f"{report.heard} {event.text}".strip()
        case Text():
            report.reply += event.text
        case ResponseEnd() if event.error and not live:
            raise event.error
        case ResponseEnd():
            report.reply = report.reply.strip() + " "
            if event.reason is Reason.CAPPED:
                log.warning("the reply was cut off at its cap")
        case Done() if event.error:
            raise event.error


@contextmanager
def _output(arguments: Namespace) -> Iterator[Write]:
    if sys.stdout is None and (arguments.output == "-" or arguments.json):
        raise InvalidInput(f"standard output is closed, and {'--json' if arguments.json else '-o -'} writes to it")
    if sys.stdin is None and arguments.text == "-":
        raise InvalidInput("standard input is closed, and - reads from it")
    if arguments.output.endswith(("/", os.sep)):
        raise InvalidInput(f"{arguments.output} names a folder, and -o needs a file")
    if arguments.output != os.devnull and _same_file(arguments.output, 1):
        arguments.output = "-"
    source = getattr(arguments, "input", None)
    if arguments.output == "-":
        if arguments.json:
            raise InvalidInput("--json and -o - would both write to standard output")
        if sys.stdout.isatty():
            raise InvalidInput("-o - would write audio to the terminal: pipe it to a player, or name a file")
    elif source and _same_file(arguments.output, 0 if source == "-" else source):
        raise InvalidInput(
            f"{arguments.output} is the input, and the answer would replace it: name another file with -o"
        )
    with ExitStack() as stack:
        target: Path | BinaryIO = Path(arguments.output)
        if arguments.output == "-":  # not sys.stdout, which at exit would try a failed write again
            target = stack.enter_context(closing_output(open(1, "wb", closefd=False)))  # noqa: SIM115
        yield stack.enter_context(wav_writer(target, SILENT_FILE_RATE))


def _same_file(path: str, other: str | int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(other))
    except OSError:
        return False


def _load(arguments: Namespace, answers: bool) -> Backend:
    from antiphon.api.backend import Backend

    name, model, given = arguments.model, find_model(arguments.model), runtime_arguments(arguments)
    if not answers:
        speaker, given["weights"] = model.speech_model(given["weights"])
        model, given["options"] = speaker, given["options"] if speaker is model else {}
    if answers and model.kind is Kind.SPEECH:
        raise Unsupported(f"{name} only reads text aloud: use `antiphon say`, or --model {DEFAULT_MODEL}")
    if not answers and model.kind is not Kind.SPEECH:
        raise Unsupported(f"{name} converses, and does not read text aloud: use `antiphon talk`")
    if model.kind is Kind.FRAME and arguments.text is not None:
        raise Unsupported(f"{name} only listens, and takes no --text: give it a recording")
    if getattr(arguments, "tail", None) is not None and (model.kind is not Kind.FRAME or arguments.mic):
        raise Unsupported("--tail is for a recording, and a model that gives a frame for each frame")
    if getattr(arguments, "image", None) and not model.sees:
        require_sight(name, None)
    for path in getattr(arguments, "image", ()):  # a file that is missing fails before the model is loaded
        open(path, "rb").close()
    with progress():
        return Backend(model, limits=Limits(sessions=1), **given)


def _open(backend: Backend, arguments: Namespace, live: bool = False) -> Session:
    settings = dict(backend.model.talk_settings) if arguments.text is None else {}
    for name in ("seed", "voice", "instructions", "listen_first", "language", "speed"):
        if (value := getattr(arguments, name, None)) is not None:
            settings[name] = value
    session = backend.open(live=live, **settings)
    for path in getattr(arguments, "image", ()):
        with open(path, "rb") as file:
            try:
                session.show(file.read(MOST_BYTES + 1))
            except InvalidInput as error:
                raise InvalidInput(f"cannot read {path}: {error}") from error
    return session


def _print(arguments: Namespace, report: _Report, *lines: str) -> None:
    report.reply, report.audio_seconds = report.reply.strip(), round(report.audio_seconds, 3)
    if arguments.json:
        print(json.dumps(vars(report)))
        return
    for line in filter(None, lines):
        print(_plain(line), file=sys.stderr if arguments.output == "-" else sys.stdout)
    if arguments.output not in (None, "-"):
        print(f"wrote {arguments.output}: {report.audio_seconds:.1f} s of speech", file=sys.stderr)


def _plain(text: str) -> str:
    """The text on one line, with nothing that a terminal would obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
