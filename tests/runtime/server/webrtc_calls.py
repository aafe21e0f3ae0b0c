"""Chromium's WebRTC calls to a real server on real weights. test_webrtc.py runs these, in a network namespace."""

import numpy as np
import pytest
import soundfile
from browser import browsing
from calling import check_event, dial
from harness import PATIENCE, silence, sound
from namespace import INSIDE
from real import recognise, spoken, words
from serving import serving, tiny

KEY = {"Authorization": "Bearer the-real-key"}
FLAGS = "--disable-features=WebRtcHideLocalIpsWithMdns", "--autoplay-policy=no-user-gesture-required"

# What OpenAI's guide has a page do. It also records what it plays.
CALL = """async (secret) => {
  const connection = new RTCPeerConnection({iceServers: []});
  const context = new AudioContext({sampleRate: 16000});
  Object.assign(window, {connection, events: [], played: []});
  connection.ontrack = ({streams, track}) => {
    const stream = new MediaStream([track]);
    Object.assign(new Audio(), {srcObject: stream}).play();
    const recorder = context.createScriptProcessor(4096, 1, 1);
    recorder.onaudioprocess = (event) => played.push(...event.inputBuffer.getChannelData(0));
    context.createMediaStreamSource(stream).connect(recorder).connect(context.destination);
    window.recorder = recorder;
  };
  window.microphone = connection.addTransceiver("audio").sender;
  window.speak = async () => {
    const raw = {echoCancellation: false, noiseSuppression: false, autoGainControl: false};
    await microphone.replaceTrack((await navigator.mediaDevices.getUserMedia({audio: raw})).getTracks()[0]);
  };
  window.channel = connection.createDataChannel("oai-events");
  channel.onmessage = ({data}) => events.push(JSON.parse(data));
  await connection.setLocalDescription();
  const headers = {Authorization: `Bearer ${secret}`, "Content-Type": "application/sdp"};
  const answer = await fetch("/v1/realtime/calls", {method: "POST", body: connection.localDescription.sdp, headers});
  await connection.setRemoteDescription({type: "answer", sdp: await answer.text()});
  return [answer.status, answer.headers.get("Location")];
}"""
STORY = "Once there was a dragon who lived on a hill. " + "Every day he flew over the village and the river. " * 4


@pytest.fixture(scope="module")
def server():
    assert INSIDE, "run these through test_webrtc.py"
    with serving("--api-key=the-real-key", "--workers=2", "--limit=live_sessions=2") as server:
        yield server


@pytest.fixture
def call(server, tmp_path):
    question = np.concatenate([silence(0.3), spoken("What is the capital of France?"), silence(2)])
    soundfile.write(microphone := tmp_path / "question.wav", question, 16_000)
    secret = server.http.post("/v1/realtime/client_secrets", headers=KEY).json()["value"]
    with browsing(*FLAGS, microphone=microphone) as tab:
        tab.page.goto(f"{server.url}/health")
        status, location = tab.page.evaluate(CALL, secret)
        assert status == 201
        yield Call(tab, location)
        tab.page.evaluate("connection.close()")
        server.wait_until_empty()


class Call:
    def __init__(self, tab, location):
        self.page, self.location, self._read = tab.page, location, 0
        self.until("session.created")

    def send(self, kind, **fields):
        self.page.evaluate("(event) => channel.send(JSON.stringify(event))", {"type": kind, **fields})

    def until(self, kind):
        """The events up to the next of this kind, each validated."""
        found = "([kind, start]) => events.slice(start).some((event) => [kind, 'error'].includes(event.type))"
        self.page.wait_for_function(found, arg=[kind, self._read], polling=50, timeout=1000 * PATIENCE)
        events = []
        for event in self.page.evaluate("events")[self._read :]:
            check_event(event)
            assert event["type"] not in ("error", "response.output_audio.delta"), event
            events.append(event)
            self._read += 1
            if event["type"] == kind:
                break
        return events

    def read_aloud(self, text):
        item = {"role": "user", "content": [{"type": "input_text", "text": text}]}
        self.send("response.create", response={"conversation": "none", "input": [item]})
        return self.until("output_audio_buffer.started")[-1]["response_id"]

    def played(self):
        return recognise(np.array(self.page.evaluate("played.splice(0)"), np.float32), 16_000)


def test_a_page_with_a_client_secret_talks_over_a_reply_and_gets_its_answer(call):
    story = call.read_aloud(STORY)
    call.page.wait_for_timeout(2500)
    call.page.evaluate("speak()")
    *before, cleared = call.until("output_audio_buffer.cleared")
    assert (before[-1]["type"], cleared["response_id"]) == ("input_audio_buffer.speech_started", story)
    assert 2500 < call.until("conversation.item.truncated")[-1]["audio_end_ms"] < 10_000
    heard = call.until("conversation.item.input_audio_transcription.completed")[-1]["transcript"]
    assert words(heard) == "what is the capital of france"
    assert "dragon" in call.played()
    *_, stopped = events = call.until("output_audio_buffer.stopped")
    (done,) = (event["response"] for event in events if event["type"] == "response.done")
    assert (stopped["response_id"], "paris" in words(done["output"][0]["content"][0]["transcript"])) == (
        done["id"],
        True,
    )
    call.page.wait_for_timeout(1000)
    assert "paris" in (answer := call.played())
    assert "village" not in answer


def test_a_speech_model_ignores_the_microphone(tmp_path):
    soundfile.write(microphone := tmp_path / "noise.wav", sound(5), 16_000)
    with tiny("piper") as server, browsing(*FLAGS, microphone=microphone) as tab:
        tab.page.goto(f"{server.url}/health")
        call = Call(tab, tab.page.evaluate(CALL, "any")[1])
        tab.page.evaluate("speak()")
        tab.page.wait_for_timeout(1000)
        assert call.read_aloud("Hello.") == call.until("output_audio_buffer.stopped")[-1]["response_id"]
        tab.page.evaluate("connection.close()")


def test_a_clear_keeps_only_the_words_that_were_played(call):
    call.send("conversation.item.create", item={"role": "user", "content": [{"text": "Tell me a long story."}]})
    call.send("response.create", response={"instructions": "You tell long stories.", "max_output_tokens": 60})
    item = call.until("response.done")[-1]["response"]["output"][0]
    call.send("output_audio_buffer.clear")
    call.until("output_audio_buffer.cleared")
    call.send("conversation.item.retrieve", item_id=item["id"])
    whole, kept = (
        each["content"][0]["transcript"] for each in (item, call.until("conversation.item.retrieved")[-1]["item"])
    )
    assert whole.startswith(kept)
    assert len(kept) < len(whole)


def test_a_socket_controls_the_call_and_a_request_ends_it_through_either_worker(server, call):
    path = f"/v1/realtime?call_id={call.location.rpartition('/')[2]}"
    with dial(server, path, additional_headers=KEY) as one, dial(server, path, additional_headers=KEY) as other:
        for socket in (one, other):
            socket.until("session.created")
        one.send("session.update", session={"instructions": "Be brief.", "audio": {"output": {"format": "g711_ulaw"}}})
        sessions = [each.until("session.updated")[-1]["session"] for each in (one, other, call)]
        assert {(each["instructions"], each["audio"]["output"]["format"]["type"]) for each in sessions} == {
            ("Be brief.", "audio/pcm")
        }
        assert server.http.post(f"{call.location}/hangup", headers=KEY).status_code == 200
        assert one.rest() == other.rest() == []
    server.logged("route=webrtc end=closed")
    call.page.wait_for_function("channel.readyState == 'closed'", polling=50)
