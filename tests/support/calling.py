"""A plain WebSocket client of /v1/realtime, in either dialect, and of /v1/live/sessions."""

import base64
import copy
import io
import json
import socket
import struct
from contextlib import contextmanager
from typing import get_args

import numpy as np
import soundfile
from harness import PATIENCE, picture
from openai.types import live, realtime
from openai.types.beta import realtime as beta
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

DUPLEX = "/v1/realtime?duplex=1&model=any&autostart=0"


def _by_type(union):
    return {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(get_args(union)[0])}


EVENT_TYPES = {"openai": _by_type(realtime.RealtimeServerEvent), "beta": _by_type(beta.RealtimeServerEvent)}
EVENT_TYPES["duplex"] = {name: kind for name, kind in EVENT_TYPES["openai"].items() if not name.startswith("session.")}
EVENT_TYPES["live"] = _by_type(live.ServerEvent)


class Events(list):
    @property
    def types(self):
        return [event["type"] for event in self]

    def of(self, kind):
        return [event for event in self if event["type"] == kind]

    @property
    def audio(self):
        return b"".join(
            base64.b64decode(event["delta"]) for event in self if event["type"].endswith("output_audio.delta")
        )

    @property
    def text(self):
        kinds = (
            "response.output_audio_transcript.delta",
            "response.output_text.delta",
            "session.output_transcript.delta",
        )
        return "".join(event["delta"] for event in self if event["type"] in kinds)

    @property
    def response(self):
        return self.of("response.done")[-1]["response"]


def check_event(event, dialect="openai"):
    """Validates an event against the `openai` SDK's type. vllm-omni's dialect has some events that the SDK lacks."""
    if "response" in event:  # its metadata is the duplex dialect's or the client's own, and may hold more than strings
        event = event | {"response": event["response"] | {"metadata": None}}
    if session := event.get("session"):
        event = event | {"session": (session := copy.deepcopy(session))}
        if dialect == "beta":  # whose type lists OpenAI's own models
            del session["model"]
        for side in session.get("audio", {}).values() if dialect == "openai" else ():
            if side["format"].get("rate", 24_000) != 24_000 or side["format"]["type"] == "pcm_f32le":
                del side["format"]  # the client asked for one that OpenAI lacks
    if dialect != "duplex" or event["type"] in EVENT_TYPES[dialect]:
        EVENT_TYPES[dialect][event["type"]].model_validate(event, strict=True)


class Caller:
    def __init__(self, websocket, dialect="openai"):
        self.websocket, self.dialect = websocket, dialect
        self.events = Events()  # all so far

    def send(self, kind, /, **fields):
        self.websocket.send(json.dumps({"type": kind, **fields}))

    def append(self, samples, **fields):
        data = samples if isinstance(samples, bytes) else pcm(samples)
        kind = "session.input_audio.append" if self.dialect == "live" else "input_audio_buffer.append"
        self.send(kind, audio=base64.b64encode(data).decode(), **fields)

    def tell(self, text, role="user", **item):
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
        self.send("conversation.item.create", item={"type": "message", "role": role, "content": content, **item})

    def ask(self, text, **response):
        self.tell(text)
        self.send("response.create", response=response)
        return self.until("response.done")

    def update(self, **session):
        self.send("session.update", session=session)
        return self.until("session.updated")[-1]["session"]

    def next(self):
        self.events.append(json.loads(self.websocket.recv(PATIENCE)))
        check_event(self.events[-1], self.dialect)
        return self.events[-1]

    def until(self, *kinds):
        """An error that is not waited for fails the test."""
        events = Events([self.next()])
        while events[-1]["type"] not in kinds:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.next())
        return events

    def error(self):
        return self.until("error")[-1]["error"]

    def settled(self):
        """Every event up to the server's answer to one more."""
        self.send("conversation.item.delete", item_id="none")
        return Events(self.until("conversation.item.deleted")[:-1])

    def rest(self):
        events = Events()
        try:
            while True:
                events.append(self.next())
        except ConnectionClosed:
            return events

    def vanish(self):
        """With a reset, and no closing handshake."""
        self.websocket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.websocket.close_socket()


@contextmanager
def dial(server, path="/v1/realtime", **how):
    with connect(server.ws + path, proxy=None, open_timeout=PATIENCE, **{"max_queue": None} | how) as websocket:
        old = "OpenAI-Beta" in how.get("additional_headers", ())
        yield Caller(
            websocket, next((name for name in ("duplex", "live") if name in path), "beta" if old else "openai")
        )


@contextmanager
def calling(server, **session):
    with dial(server) as caller:
        caller.until("session.created")
        caller.update(**session)
        yield caller


@contextmanager
def duplex(server, hang_up=True, **session):
    with dial(server, DUPLEX) as caller:
        caller.update(**session)
        yield caller
        if hang_up:
            caller.send("session.close")
            assert caller.rest().types[-1] == "session.closed"


@contextmanager
def live_session(server, **session):
    with dial(server, "/v1/live/sessions") as caller:
        caller.send("session.start", session={"model": "any"} | session)
        caller.until("session.started")
        yield caller


def pcm(samples):
    return np.rint(np.clip(samples, -1, 32767 / 32768) * 32768).astype("<i2").tobytes()


def picture_url(width=64, height=48):
    Image.fromarray(picture(width, height)).save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def data_url(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()
