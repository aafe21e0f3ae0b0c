"""The scripted call. Each step tries one part of the model, in an order that blames the first one at fault."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from antiphon.api.backend import Backend
from antiphon.profiling.checkup.judge import Judge, Speech, agreement, speech_of, words
from antiphon.scheduler.events import Done, Heard, Text
from antiphon.scheduler.session import Kind

QUESTION, ANSWER = "What is the capital of France?", "paris"
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs home."
PICTURE_QUESTION, COLOUR = "What color is this picture?", "red"
LEAST_AGREEMENT = 0.7
LEAD_SECONDS, TAIL_SECONDS = 4, 12  # of silence around the question, in which a frame model greets and answers
MOST_SECONDS = 60


class Finding(NamedTuple):
    """The outcome of one step."""

    stage: str
    passed: bool
    evidence: str


class _Answer(NamedTuple):
    heard: str
    text: str
    speech: Speech


def try_stages(backend: Backend, judge: Judge) -> Iterator[Finding]:
    """Yields a finding for each part of the model. Raises the error with which a session ends, if one does."""
    model = backend.model
    if model.kind is Kind.SPEECH:
        yield _spoken("voice", judge, SENTENCE, _ask(backend, SENTENCE).speech)
    elif not model.writes:
        yield _spoken("codec", judge, SENTENCE, _ask(backend, judge.say(SENTENCE)).speech)
    elif model.kind is Kind.FRAME:
        samples, rate = judge.say(QUESTION)
        answer = _ask(backend, (np.pad(samples, (LEAD_SECONDS * rate, TAIL_SECONDS * rate)), rate))
        if model.transcribes:
            yield _heard(answer)
        yield _mentions("ear and thinker", QUESTION, answer.text, ANSWER)
        yield _spoken("voice", judge, answer.text, answer.speech)
    else:
        written = _ask(backend, QUESTION)
        yield _mentions("thinker", QUESTION, written.text, ANSWER)
        yield _spoken("voice", judge, written.text, written.speech)
        spoken = _ask(backend, judge.say(QUESTION), **model.talk_settings)
        if model.transcribes:
            yield _heard(spoken)
        yield _mentions("ear", f"{QUESTION} (aloud)", spoken.text, ANSWER)
        if model.picture_format:
            red = np.full((480, 640, 3), (220, 20, 20), np.uint8)
            yield _mentions("vision", PICTURE_QUESTION, _ask(backend, PICTURE_QUESTION, red).text, COLOUR)


def _ask(backend: Backend, question: str | Speech, picture: Any = None, **settings: Any) -> _Answer:
    with backend.open(seed=0, max_seconds=MOST_SECONDS, **settings) as session:
        if picture is not None:
            session.show(picture)
        session.send(*((question,) if isinstance(question, str) else question))
        session.send(None)
        events = list(session)
    if isinstance(done := events[-1], Done) and done.error:
        raise done.error
    heard = " ".join(event.text for event in events if isinstance(event, Heard))
    return _Answer(heard, "".join(event.text for event in events if isinstance(event, Text)).strip(), speech_of(events))


def _heard(answer: _Answer) -> Finding:
    return Finding("ear", agreement(QUESTION, answer.heard) >= LEAST_AGREEMENT, f"it heard {_quote(answer.heard)}")


def _mentions(stage: str, question: str, text: str, word: str) -> Finding:
    return Finding(stage, word in words(text), f"to {_quote(question)} it answered {_quote(text)}")


def _spoken(stage: str, judge: Judge, text: str, speech: Speech) -> Finding:
    samples, rate = speech
    if not np.isfinite(samples).all():
        return Finding(stage, False, "its audio holds NaN or infinite samples")
    share = agreement(text, transcript := judge.transcribe(speech))
    evidence = f"in {len(samples) / rate:.1f} s of its audio, Whisper heard {_quote(transcript)}: {share:.0%} right"
    return Finding(stage, share >= LEAST_AGREEMENT, evidence)


def _quote(text: str) -> str:
    return repr(text if len(text) <= 120 else f"{text[:120]}...")
