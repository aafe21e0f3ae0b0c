"""Headless Chromium, driven by Playwright. CHROMIUM names the program where it is not on PATH."""

import base64
import json
import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from harness import PATIENCE

PACKAGES = Path(__file__).parents[2] / "build" / "clients"
INSECURE_HOST = "insecure.test"  # loopback, under a name that a browser does not trust
_A_SECOND_OF_TONE = base64.b64encode((b"\x00\x20" * 50 + b"\x00\xe0" * 50) * 240).decode()
_FLAGS = [
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-quic",
    "--use-fake-device-for-media-stream",
]


def _playwright():
    """The other packages in that folder must not be seen by other tests."""
    assert PACKAGES.is_dir(), "Playwright is not installed: run `make build/clients`"
    with patch.object(sys, "path", [*sys.path, str(PACKAGES)]):
        from playwright import sync_api
    sync_api.expect.set_options(timeout=1000 * PATIENCE)
    return sync_api


def expect(locator):
    return _playwright().expect(locator)


class Tab:
    """A page, and the events that crossed its sockets."""

    def __init__(self, page):
        self.page = page
        self.status, self.problem = page.get_by_role("status"), page.locator("#problem")
        self.box = page.get_by_label("Message")
        self.faults = []
        self._frames = {"framesent": [], "framereceived": []}
        page.set_default_timeout(1000 * PATIENCE)
        page.on("websocket", self._watch)
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))

    def _watch(self, socket):
        for name, frames in self._frames.items():
            socket.on(name, lambda text, frames=frames: frames.append(json.loads(text)))

    def sent(self, kind):
        return [event for event in self._frames["framesent"] if event["type"] == kind]

    def received(self, kind):
        return [event for event in self._frames["framereceived"] if event["type"] == kind]

    def wait_for(self, condition):
        """Playwright delivers events only while it is being called."""
        for _ in range(20 * PATIENCE):
            if found := condition():
                return found
            self.page.wait_for_timeout(50)
        raise TimeoutError(self.page.locator("main").inner_text())

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def type(self, text):
        expect(self.page.locator("#unlock")).to_be_hidden()
        self.box.fill(text)
        self.page.keyboard.press("Enter")

    def words(self, role):
        return self.page.locator(f".message.{role}:visible .words")

    def unlock(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def wait_for_sound(self, meter="Model"):
        """The model's meter reads what goes to the loudspeaker, so it shows audio that is played, not only received."""
        self.wait_for(lambda: float(self.page.get_by_role("meter", name=meter).get_attribute("value")) > 0.4)


class Script:
    """Stands in for a turn model's socket, for an order of events that no real one can be made to keep to."""

    def __init__(self, tab):
        self.heard = []
        self.socket = None
        self._tab = tab
        model = {"id": "scripted", "kind": "turn", "voices": [], "takes": ["instructions"], "transcribes": True}
        tab.page.route("**/v1/models", lambda route: route.fulfill(json={"data": [model]}))
        tab.page.route_web_socket(re.compile("/v1/realtime"), self._open)

    def _open(self, socket):
        self.socket = socket
        socket.on_message(self._hear)
        self.emit("session.created")

    def _hear(self, text):
        self.heard.append(event := json.loads(text))
        if event["type"] == "session.update":
            self.emit("session.updated")
        elif event["type"] == "conversation.item.create":
            self.emit("conversation.item.added", item=event["item"])

    def emit(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def wait_for(self, kind):
        return self._tab.wait_for(lambda: [event for event in self.heard if event["type"] == kind])[-1]

    def reply(self, *phrases):
        """Opens the response that is asked for. Each phrase is its text, and the seconds of its audio that come."""
        self.emit("response.created", response=self.wait_for("response.create")["response"])
        self.heard.clear()
        for text, seconds in phrases:
            self.emit("response.output_audio_transcript.delta", delta=text)
            for _ in range(seconds):
                self.emit("response.output_audio.delta", item_id="reply", delta=_A_SECOND_OF_TONE)


@contextmanager
def browsing(*more_flags, microphone=None, **context):
    """`microphone` is a WAV file, played once each time it is opened. Without one, the user refuses the microphone."""
    program = shutil.which(os.environ.get("CHROMIUM", "chromium")) or shutil.which("google-chrome")
    assert program, "install Chromium, or name it in CHROMIUM"
    answer = "--use-fake-ui-for-media-stream" + ("" if microphone else "=deny")
    flags = [
        *_FLAGS,
        *more_flags,
        answer,
        *([f"--use-file-for-fake-audio-capture={microphone}%noloop"] if microphone else []),
    ]
    with _playwright().sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        tab = Tab(browser.new_page(**context))
        yield tab
        browser.close()
    assert tab.faults == []
