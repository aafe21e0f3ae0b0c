"""The page at `/`, in headless Chromium against real servers."""

import base64
import json
import re
from urllib.parse import urlsplit

import numpy as np
import pytest
import soundfile
from browser import INSECURE_HOST, Tab, browsing, expect
from real import recognise, wer
from serving import serving, tiny

pytestmark = pytest.mark.full

RATE = 24_000
CLIP = "would_you_please_turn_on_living_room_lamp.wav"
CLIP_WORDS = "Would you please turn on the living room lamp?"
STORY = "Tell me a long story about a dragon."
KEY = "open-sesame"


@pytest.fixture(scope="module")
def cascade():
    """On one thread: torch's threads wait for each other, and fall behind when the client takes one of their cores."""
    with serving("--model", "cascade", env={"OMP_NUM_THREADS": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def piper():
    """Behind a key, and with room for one call."""
    with serving("--model", "piper", "--api-key", KEY, "--limit", "sessions=1") as server:
        yield server


@pytest.fixture
def clip(shared, tmp_path):
    """With silence after it: at the end of its file, Chromium's microphone goes on with a buzz."""
    samples, rate = soundfile.read(shared / "speech" / CLIP)
    soundfile.write(tmp_path / CLIP, np.concatenate([samples, np.zeros_like(samples[:rate])]), rate)
    return tmp_path / CLIP


def instruct(tab, instructions):
    tab.button("Settings").click()
    tab.page.get_by_label("Instructions").fill(instructions)
    tab.button("Done").click()


def audio_of(tab, item):
    deltas = [event["delta"] for event in tab.received("response.output_audio.delta") if event["item_id"] == item]
    return np.frombuffer(b"".join(map(base64.b64decode, deltas)), "<i2").astype(np.float32) / 32768


def finished_audio(tab, index=0):
    tab.wait_for(lambda: len(tab.received("response.output_audio.done")) > index)
    return audio_of(tab, tab.received("response.output_audio.done")[index]["item_id"])


def test_a_clip_as_the_microphone_is_transcribed_and_answered_aloud(cascade, clip):
    with browsing(microphone=clip) as tab:
        tab.page.goto(cascade.url)
        tab.button("Talk").click()
        tab.wait_for_sound("You")
        tab.wait_for_sound()
        audio = finished_audio(tab)
        heard, answer = tab.words("user").inner_text(), tab.words("assistant").inner_text()
        expect(tab.page.locator("#latency")).to_have_text(re.compile(r"^[\d,]+ ms$"))
        expect(tab.page.locator("#untrained")).to_be_hidden()

        tab.page.keyboard.press("Escape")
        expect(tab.status).to_have_text("Listening")
        tab.button("Mute").click()
        expect(tab.status).to_have_text("Muted")
        tab.button("End").click()
        expect(tab.status).to_have_text("Ready")
        cascade.wait_until_empty()
    assert wer([CLIP_WORDS], [heard]) < 15
    assert wer([answer], [recognise(audio, RATE)]) < 40


def test_the_button_interrupts_at_what_was_played_and_the_call_goes_on(cascade):
    with browsing() as tab:
        tab.page.goto(cascade.url)
        tab.type(STORY)
        tab.wait_for_sound()
        item = tab.received("response.output_audio.delta")[0]["item_id"]
        expect(tab.status).to_have_text("Speaking")
        tab.button("Interrupt").click()
        [truncated] = tab.wait_for(lambda: tab.received("conversation.item.truncated"))
        [done] = tab.wait_for(lambda: tab.received("response.done"))
        assert done["response"]["status"] == "cancelled"
        assert truncated["item_id"] == item
        assert 0 < truncated["audio_end_ms"] <= 1000 * len(audio_of(tab, item)) / RATE
        expect(tab.status).to_have_text("Ready")
        expect(tab.page.get_by_role("meter", name="Model")).to_have_attribute("value", "0")
        expect(tab.page.locator(".message.assistant")).to_contain_text("Interrupted after")

        tab.type("What is the capital of France?")
        expect(tab.words("assistant").nth(1)).to_contain_text("Paris")
        assert tab.received("error") == []


def test_a_voice_interrupts(cascade, clip):
    with browsing(microphone=clip) as tab:
        tab.page.goto(cascade.url)
        tab.type(STORY)
        tab.wait_for_sound()
        tab.button("Talk").click()
        expect(tab.page.locator(".message.assistant").first).to_contain_text("Interrupted after")
        expect(tab.words("user").nth(1)).to_contain_text("living room")
        expect(tab.words("assistant")).to_have_count(2)
        assert len(tab.received("conversation.item.truncated")) == 1
        assert tab.sent("response.cancel") == tab.received("error") == []


def test_the_instructions_and_the_voice_reach_the_session(cascade):
    with browsing() as tab:
        tab.page.goto(cascade.url)
        tab.button("Settings").click()
        tab.page.get_by_label("Instructions").fill("Be brief.")
        [voice] = tab.page.get_by_label("Voice").select_option(index=1)
        tab.button("Done").click()
        tab.type("Hello.")
        [updated] = tab.wait_for(lambda: tab.received("session.updated"))
        assert updated["session"]["instructions"] == "Be brief."
        assert updated["session"]["audio"]["output"]["voice"] == voice


def test_a_call_does_not_start_with_instructions_that_are_too_long(cascade):
    with browsing() as tab:
        tab.page.goto(cascade.url)
        instruct(tab, "Answer 1, 2 or 3. " * 3000)
        tab.type("Hello.")
        expect(tab.problem).to_contain_text("the instructions are too long")
        expect(tab.button("End")).to_be_disabled()
        expect(tab.box).to_have_value("Hello.")
        assert tab.sent("conversation.item.create") == []
        cascade.wait_until_empty()

        instruct(tab, "Be brief.")
        tab.button("Send").click()
        tab.wait_for_sound()


def test_a_message_that_is_refused_goes_back_to_the_box_and_gets_no_answer(cascade):
    text = "word " * 60_000 + "end"
    with browsing() as tab:
        tab.page.goto(cascade.url)
        tab.type(text)
        expect(tab.problem).not_to_be_empty()
        assert "limit" not in tab.problem.inner_text()
        assert tab.box.input_value() == text
        assert tab.sent("response.create") == []
        expect(tab.status).to_have_text("Ready")


def test_a_refused_microphone_is_explained(cascade):
    with browsing() as tab:
        tab.page.goto(cascade.url)
        tab.button("Talk").click()
        expect(tab.problem).to_contain_text("microphone was refused")
        expect(tab.status).to_have_text("Ready")


def test_an_insecure_origin_is_explained(cascade, clip):
    with browsing(microphone=clip) as tab:
        tab.page.goto(f"http://{INSECURE_HOST}:{urlsplit(cascade.url).port}")
        tab.button("Talk").click()
        expect(tab.problem).to_contain_text("HTTPS")


def test_the_key_is_asked_for_until_it_is_right_and_then_text_is_read_aloud(piper):
    text = "The morning train was late again, so we walked along the river."
    with browsing() as tab:
        tab.page.goto(piper.url)
        tab.unlock("wrong")
        expect(tab.page.locator("#key-problem")).to_contain_text("refused")
        tab.unlock("not a token")
        expect(tab.page.locator("#key-problem")).to_contain_text("letters")
        tab.unlock(KEY)
        tab.type(text)
        expect(tab.button("Talk")).to_be_hidden()
        tab.wait_for_sound()
        assert wer([text], [recognise(finished_audio(tab), RATE)]) < 20
    piper.wait_until_empty()


def test_html_in_a_message_shows_as_text(cascade):
    """No model can be relied on to write it, so it is put into the reply on the way."""
    html = '<img src="x" onerror="document.title=1"><b>bold</b> &amp;'

    def relay(socket):
        def forward(text):
            event = json.loads(text)
            socket.send(json.dumps(event | {"delta": html}) if event["type"].endswith("transcript.delta") else text)

        socket.connect_to_server().on_message(forward)

    with browsing() as tab:
        tab.page.route_web_socket(re.compile("/v1/realtime"), relay)
        tab.page.goto(cascade.url)
        tab.type(html)
        expect(tab.words("user")).to_have_text(html)
        expect(tab.words("assistant")).to_contain_text(html)
        assert tab.page.get_by_role("log").locator("img, b").count() == 0


def test_a_full_server_is_explained_and_the_text_stays_for_a_later_try(piper):
    with browsing() as tab:
        other = Tab(tab.page.context.browser.new_page())
        for each in (other, tab):
            each.page.goto(piper.url)
            each.unlock(KEY)
        other.type("I was here first.")
        other.wait_for_sound()

        tab.type("Is there room?")
        expect(tab.problem).to_have_text("The server is full. Try again in a moment.")
        expect(tab.button("End")).to_be_disabled()
        expect(tab.box).to_have_value("Is there room?")
        expect(tab.words("user")).to_have_count(0)

        other.page.close()
        piper.wait_until_empty()
        tab.button("Send").click()
        tab.wait_for_sound()
        expect(tab.problem).to_be_empty()
        expect(tab.box).to_be_focused()
    piper.wait_until_empty()


def test_the_page_asks_for_nothing_outside_its_path_prefix(cascade):
    prefix, asked = f"{cascade.url}/under/here/", []

    def proxy(route):
        asked.append(route.request.url)
        route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, f"{cascade.url}/")))

    with browsing() as tab:
        tab.page.route("**/*", proxy)
        tab.page.goto(prefix)
        with tab.page.expect_websocket() as socket:
            tab.type("Hello.")
        assert socket.value.url.startswith(f"{cascade.ws}/under/here/v1/realtime")
    assert f"{prefix}v1/models" in asked
    assert all(url.startswith(prefix) for url in asked)


def test_a_frame_model_from_its_warm_up_to_a_lost_connection(clip):
    with browsing(microphone=clip) as tab, tiny("moshi", ready=False) as server:
        tab.page.goto(server.url)
        expect(tab.status).to_have_text("Warming up")
        tab.button("Talk").click()
        expect(tab.page.locator("#untrained")).to_be_visible()
        expect(tab.page.get_by_label("Message")).to_be_hidden()
        expect(tab.status).to_have_text("Speaking")
        tab.wait_for_sound()

        server.process.kill()
        expect(tab.problem).to_contain_text("does not answer")
        expect(tab.button("Talk")).to_be_disabled()


def test_the_camera_sends_a_frame_a_second_and_stops_with_the_call(clip):
    with tiny("minicpm-o") as server, browsing(microphone=clip) as tab:
        tab.page.goto(server.url)
        tab.button("Camera").click()
        expect(tab.page.get_by_label("What the model sees")).to_be_visible()
        tab.button("Talk").click()
        tab.wait_for(lambda: server.metrics().get("antiphon_tick_seconds_count:vision", 0) >= 3)
        assert not tab.received("error")
        tab.page.screenshot(path=clip.with_name("camera.png"))
        tab.button("End").click()
        expect(tab.page.get_by_label("What the model sees")).to_be_hidden()
        expect(tab.button("Camera")).to_have_attribute("aria-pressed", "false")
