"""The page, when its server ends a call, stops, hangs or changes."""

import base64
import re
import signal
from urllib.parse import urlsplit

import pytest
from browser import Script, browsing, expect
from serving import serving, tiny

pytestmark = pytest.mark.full

TEXT = "The morning train was late again, so we walked along the river until the rain began. " * 3
COUNT_PLAYED = """
window.played = 0;
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  this.addEventListener("ended", () => {
    if (this.context.currentTime > when + this.buffer.duration - 0.01) window.played += this.buffer.length;
  });
  start.call(this, when);
};
"""


@pytest.fixture(scope="module")
def piper():
    with serving("--model", "piper", "--limit", "idle_seconds=5") as server:
        yield server


def assert_all_is_played(tab):
    samples = sum(len(base64.b64decode(each["delta"])) // 2 for each in tab.received("response.output_audio.delta"))
    assert samples > 10 * 24_000
    tab.wait_for(lambda: tab.page.evaluate("played") == samples)
    expect(tab.page.locator(".unheard")).to_have_count(0)


def test_a_call_is_idle_only_once_its_reply_has_been_played(piper):
    with browsing() as tab:
        tab.page.add_init_script(COUNT_PLAYED)
        tab.page.goto(piper.url)
        tab.type(TEXT)
        tab.wait_for(lambda: tab.received("response.done"))
        assert_all_is_played(tab)
        assert tab.received("error") == []
        expect(tab.problem).to_contain_text("nothing was said for a while")
        expect(tab.button("End")).to_be_disabled()

        tab.type(TEXT)
        tab.wait_for_sound()
        tab.button("End").click()
        expect(tab.page.locator(".message.user").last).to_contain_text("Ended after")
        expect(tab.page.locator(".unheard")).to_contain_text("until the rain began. The morning")


def test_the_page_plays_what_came_and_follows_a_server_that_returns_with_a_key_and_another_model():
    with browsing() as tab:
        tab.page.add_init_script(COUNT_PLAYED)
        with serving("--model", "piper") as first:
            tab.page.goto(first.url)
            tab.type(TEXT)
            tab.wait_for(lambda: tab.received("response.done"))
            first.process.kill()
        assert_all_is_played(tab)
        expect(tab.status).to_have_text("No answer")
        expect(tab.problem).to_contain_text("Check that it is running")
        tab.type("Anyone there?")
        expect(tab.box).to_have_value("Anyone there?")

        with tiny("cascade", "--port", urlsplit(first.url).port, "--api-key", "sesame"):
            tab.unlock("sesame")
            expect(tab.page.locator("#model")).to_have_text("cascade")
            expect(tab.button("Talk")).to_be_enabled()
            expect(tab.problem).to_be_empty()
            expect(tab.words("user")).to_have_text([TEXT])
            tab.button("Send").click()
            tab.wait_for(lambda: len(tab.received("response.created")) == 2)
            tab.button("End").click()


def test_a_frozen_server_ends_the_call_and_gives_the_text_back(piper):
    with browsing() as tab:
        tab.page.goto(piper.url)
        expect(tab.status).to_have_text("Ready")
        (worker,) = piper.workers
        worker.send_signal(signal.SIGSTOP)
        try:
            tab.type("Hello.")
            expect(tab.status).to_have_text("No answer")
            expect(tab.problem).to_contain_text("does not answer")
            expect(tab.box).to_have_value("Hello.")
        finally:
            worker.send_signal(signal.SIGCONT)
        tab.button("Send").click()
        tab.wait_for_sound()


@pytest.mark.parametrize(
    ("health", "status", "advice"),
    [
        ("loading", "Warming up", "is loading"),
        ("draining", "Shutting down", "when it is back"),
        ("failed", "The server has failed", "Restart the server"),
    ],
)
def test_text_waits_in_the_box_while_the_server_takes_no_calls(piper, health, status, advice):
    with browsing() as tab:
        tab.page.goto(piper.url)
        expect(tab.status).to_have_text("Ready")
        tab.page.route("**/health", lambda route: route.fulfill(status=503, json={"status": health}))
        expect(tab.status).to_have_text(status)
        tab.type("Hello.")
        expect(tab.problem).to_contain_text(advice)
        expect(tab.box).to_have_value("Hello.")
        expect(tab.words("user")).to_have_count(0)
        tab.page.unroute("**/health")
        expect(tab.status).to_have_text("Ready")
        expect(tab.problem).to_be_empty()


def test_an_open_call_outlives_a_drain_but_not_a_failure(piper):
    with browsing() as tab:
        script, looks = Script(tab), []
        tab.page.goto(piper.url)
        tab.type("Hello.")
        script.wait_for("response.create")
        tab.page.route("**/health", lambda route: looks.append(route.fulfill(status=503, json={"status": "draining"})))
        tab.wait_for(lambda: len(looks) > 2)
        expect(tab.status).to_have_text("Thinking")
        tab.page.route("**/health", lambda route: route.fulfill(status=503, json={"status": "failed"}))
        expect(tab.status).to_have_text("The server has failed")
        expect(tab.button("End")).to_be_disabled()


def test_a_socket_that_never_opens_is_given_up_and_text_that_has_no_room_in_the_box_is_marked(piper):
    with browsing() as tab:
        tab.page.route_web_socket(re.compile("/v1/realtime"), lambda socket: None)
        tab.page.goto(piper.url)
        tab.type("First.")
        tab.box.fill("Second.")
        expect(tab.problem).to_contain_text("did not take the call")
        expect(tab.page.locator(".message.user")).to_contain_text("Not sent")
        expect(tab.box).to_have_value("Second.")


def test_an_error_is_explained_by_its_code_and_never_by_its_text(piper):
    advice = {"fell_behind": "less busy", "queue_full": "Send less", "server_error": "log", "unheard_of": "Try again"}
    with browsing() as tab:
        script = Script(tab)
        tab.page.goto(piper.url)
        tab.type("Hello.")
        script.wait_for("response.create")
        for code, words in advice.items():
            script.emit("error", error={"code": code, "message": "(limit: some_limit)"})
            expect(tab.problem).to_contain_text(words)
            expect(tab.problem).not_to_contain_text("some_limit")
