"""A plain WebSocket client of /v1/realtime, in either dialect."""

import base64
import io
import json
import socket
import struct
from contextlib import contextmanager

import numpy as np
import soundfile
from harness import PATIENCE, picture
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

DUPLEX = "/v1/realtime?duplex=1&model=any&autostart=0"


class Events(list):
    @property
    def types(self):
        return [event["type"] for event in self]

    def of(self, kind):
        return [event for event in self if event["type"] == kind]

    @property
    def audio(self):
        return b"".join(base64.b64decode(event["delta"]) for event in self.of("response.output_audio.delta"))

    @property
    def text(self):
        kinds = ("response.output_audio_transcript.delta", "response.output_text.delta")
        return "".join(event["delta"] for event in self if event["type"] in kinds)

    @property
    def response(self):
        return self.of("response.done")[-1]["response"]


class Caller:
    def __init__(self, websocket):
        self.websocket = websocket
        self.events = Events()  # all so far

    def send(self, kind, /, **fields):
        self.websocket.send(json.dumps({"type": kind, **fields}))

    def append(self, samples, **fields):
        data = samples if isinstance(samples, bytes) else pcm(samples)
        self.send("input_audio_buffer.append", audio=base64.b64encode(data).decode(), **fields)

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
        yield Caller(websocket)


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


def pcm(samples):
    return np.rint(np.clip(samples, -1, 32767 / 32768) * 32768).astype("<i2").tobytes()


def picture_url(width=64, height=48):
    Image.fromarray(picture(width, height)).save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def data_url(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()
