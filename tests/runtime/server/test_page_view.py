"""What the page shows and where its focus is, with a script for a model."""

import pytest
from browser import Script, browsing, expect
from serving import tiny

pytestmark = pytest.mark.full

AT_THE_END = "node => node.scrollHeight - node.scrollTop - node.clientHeight < 2"
TWO_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def url():
    with tiny("piper") as server:
        yield server.url


@pytest.fixture
def call(url):
    """A tab that has sent a message, and the script that will answer it."""
    with browsing() as tab:
        script = Script(tab)
        tab.page.goto(url)
        tab.type("Hello.")
        script.wait_for("response.create")
        yield tab, script


def speak(script):
    script.emit("input_audio_buffer.speech_started")
    script.emit("input_audio_buffer.speech_stopped")


def test_it_thinks_from_the_end_of_speech_until_it_is_interrupted_or_no_answer_is_coming(call):
    tab, script = call
    script.reply()
    script.emit("response.done", response={"status": "completed"})
    expect(tab.status).to_have_text("Ready")
    tab.page.clock.install()
    tab.page.clock.pause_at(tab.page.evaluate("Date.now() / 1000") + 60)

    def shows(status):
        tab.wait_for(lambda: tab.page.clock.run_for(1) or tab.status.inner_text() == status)

    speak(script)
    shows("Thinking")
    tab.button("Interrupt").click()
    script.wait_for("response.cancel")
    shows("Ready")
    speak(script)
    shows("Thinking")
    script.emit("conversation.item.input_audio_transcription.completed", item_id="noise", transcript="")
    shows("Ready")
    speak(script)
    shows("Thinking")
    tab.page.clock.fast_forward(11_000)
    shows("Ready")


def test_a_missing_microphone_is_explained(call):
    tab, _ = call
    tab.page.evaluate("() => { MediaDevices.prototype.getUserMedia = () => Promise.reject({ name: 'NotFoundError' }) }")
    tab.button("Talk").click()
    expect(tab.problem).to_have_text("No microphone was found. Connect one, then press Talk again.")


@pytest.mark.parametrize("button", ["Interrupt", "End"])
def test_typing_after_a_button_goes_to_the_box(call, button):
    tab, script = call
    script.reply(("A long story.", 30))
    tab.button(button).click()
    expect(tab.status).to_have_text("Ready")
    tab.page.keyboard.type("no more")
    expect(tab.box).to_have_value("no more")
    expect(tab.problem).to_be_empty()


@pytest.mark.parametrize("cause", ["Ended", "Interrupted"])
def test_words_that_end_or_a_new_message_cuts_are_marked(call, cause):
    tab, script = call
    script.reply(("Once", 1), (" upon a time, there was a dragon.", 60), (" It slept.", 1))
    script.emit("response.done", response={"status": "completed"})
    tab.wait_for_sound()
    tab.page.wait_for_timeout(1500)
    if cause == "Ended":
        tab.button("End").click()
    else:
        tab.type("Stop.")
    expect(tab.page.locator(".message.assistant")).to_contain_text(f"{cause} after")
    unheard = tab.page.locator(".unheard").inner_text()
    assert unheard.endswith("a dragon. It slept.")
    assert "Once" not in unheard


def test_words_whose_audio_never_came_are_marked_when_the_socket_is_lost(call):
    tab, script = call
    script.reply(("Once upon a time.", 2), (" There was a dragon.", 0))
    script.socket.close(code=1001)
    expect(tab.page.locator(".message.assistant")).to_contain_text("Cut off after 2.0 s")
    expect(tab.page.locator(".unheard")).to_have_text("There was a dragon.")
    expect(tab.problem).to_contain_text("The connection was lost")


@pytest.mark.parametrize(("width", "height"), [(390, 330), (750, 340)])
def test_a_small_window_keeps_the_newest_words_and_the_controls_in_view(call, width, height):
    tab, script = call
    scroller = tab.page.locator("#scroller")

    def more(text):
        script.emit("response.output_audio_transcript.delta", delta=text)
        expect(tab.words("assistant")).to_contain_text(text)
        tab.page.evaluate(TWO_FRAMES)

    script.reply()
    more("A line.\n" * 40)
    tab.page.set_viewport_size({"width": width, "height": height})
    more("Another.\n" * 5)
    assert scroller.evaluate(AT_THE_END)
    assert scroller.bounding_box()["height"] > 100
    for control in (tab.box, tab.status, *map(tab.button, ("Talk", "Interrupt", "End", "Settings"))):
        expect(control).to_be_in_viewport(ratio=1)

    scroller.evaluate("node => node.scrollTop = 0")
    tab.page.evaluate(TWO_FRAMES)
    more("The reader has scrolled back.")
    assert scroller.evaluate("node => node.scrollTop") == 0
