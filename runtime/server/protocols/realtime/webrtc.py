"""A Realtime call over WebRTC: audio on media tracks, and the same events on a data channel. It needs aiortc."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import av
from aiortc import MediaStreamTrack, RTCConfiguration, RTCIceServer, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from antiphon.scheduler.errors import Closed, InvalidInput, QueueFull, Unsupported
from antiphon.scheduler.events import Event, SpeechBoundary
from antiphon.server.context import Worker
from antiphon.server.errors import Idle, TooFast, TooLarge, Unavailable
from antiphon.server.protocols.outbox import AudioHead, Json, Outbox
from antiphon.server.protocols.pcm import OPENAI
from antiphon.server.protocols.realtime import transcription
from antiphon.server.protocols.realtime.client_events import ClientEvents
from antiphon.server.protocols.realtime.data_channel import DataChannelWire
from antiphon.server.protocols.realtime.paced_track import PacedTrack
from antiphon.server.protocols.realtime.server_events import ServerEvents, error_event
from antiphon.server.protocols.realtime.settings import RealtimeSettings
from antiphon.server.tasks import until_first
from antiphon.server.transport.json_fields import JsonFields, as_json
from antiphon.server.transport.sockets import Socket

AHEAD_BYTES = 120 * 2 * OPENAI.rate  # of unplayed audio, at which the session pauses
EARLY_SECONDS, CLOCK_DRIFT = 10, 0.05
WATCH_SECONDS = 0.5
PARTING_SECONDS = 1.0  # for the last events to leave
MOST_MEDIA, MOST_CANDIDATES, MOST_CONTROLLERS = 4, 32, 4


async def answer_call(worker: Worker, offer: str, sessions: list[JsonFields]) -> tuple[str, str]:
    """Starts a call with these settings, each over the last. Returns its id and the SDP answer."""
    if any(session.text("type") == "transcription" for session in sessions):
        settings, update = transcription.default_settings(worker.engine.dictation), transcription.updated
    else:
        settings, update = RealtimeSettings(worker.engine.model), _updated
    for session in sessions:
        settings = await update(settings, session)
    call = Call(worker)
    return call.id, await call.start(_without_candidates(offer, worker), replace(settings, input=OPENAI, output=OPENAI))


async def _updated(old: RealtimeSettings, session: JsonFields) -> RealtimeSettings:
    return await old.updated(session)


def _without_candidates(offer: str, worker: Worker) -> str:
    """The offer without the addresses that it would have the server send to. The client's own checks reveal its.

    A server that has been given an ICE server is behind NAT, and keeps those that need no multicast DNS.
    """
    lines = offer.splitlines()
    if sum(line.startswith("m=") for line in lines) > MOST_MEDIA:
        raise InvalidInput(f"an offer may have at most {MOST_MEDIA} media sections")
    usable = [line for line in lines if line.startswith("a=candidate") and ".local" not in line.lower()]
    kept = set(usable[:MOST_CANDIDATES] if worker.config.ice_servers else ())
    return "".join(f"{line}\r\n" for line in lines if line in kept or not re.match("a=(candidate|end-of-cand)", line))


class _CallOutbox(Outbox):
    """Sends audio to the track, and every other event to the data channel and to each controlling socket."""

    def __init__(self, socket: Socket, track: PacedTrack) -> None:
        super().__init__(socket)
        self.track = track
        self.controllers: list[Socket] = []

    @property
    def has_room(self) -> bool:
        return super().has_room and self.track.unplayed_bytes < AHEAD_BYTES

    def emit_audio(self, head: AudioHead, data: bytes) -> None:
        self.track.add(head.fields["response_id"], data)

    def _write(self, event: Json) -> None:
        if event["type"] == "response.done":
            self.track.end(event["response"]["id"])
        self.socket.write(data := as_json(event))
        for socket in self.controllers:
            socket.write(data) if socket.wire.writable.is_set() else socket.wire.fail(Idle("events are not being read"))

    async def flush(self) -> None:
        await super().flush()
        await _until(lambda: self.track.unplayed_bytes < AHEAD_BYTES)


class _CallServerEvents(ServerEvents):
    outbox: _CallOutbox

    async def run(self) -> None:
        await until_first(self._play_out(), self.session.raise_once_aborted())

    async def _play_out(self) -> None:
        try:
            await super().run()
        except Unavailable:  # a drain lets the last words be played
            await _until(lambda: not self.outbox.track.unplayed_bytes)
            raise

    def translate(self, event: Event) -> None:
        super().translate(event)
        if isinstance(event, SpeechBoundary) and event.speaking and self.settings.detection.interrupt:
            self.clear_audio()

    def clear_audio(self) -> None:
        played = self.outbox.track.clear()
        for reply in self.replies:
            if (seconds := played.get(reply.id)) is not None:
                self.cut(reply, seconds)
                place = {"item_id": reply.item_id, "content_index": 0}
                self.outbox.emit("conversation.item.truncated", **place, audio_end_ms=round(seconds * 1000))


class _OnTracks(ClientEvents):
    """Takes events from several sockets, one at a time. The tracks fix the formats."""

    def __init__(self, out: ServerEvents) -> None:
        super().__init__(out)
        self._turn = asyncio.Lock()

    async def _handle(self, event: JsonFields) -> None:
        async with self._turn:
            await super()._handle(event)

    async def _updated(self, session: JsonFields) -> RealtimeSettings:
        return replace(await super()._updated(session), input=OPENAI, output=OPENAI)


class _CallClientEvents(_OnTracks):
    event_types = ClientEvents.event_types | {"output_audio_buffer.clear"}
    out: _CallServerEvents

    async def on_response_create(self, event: JsonFields) -> None:
        event.object("response").object("audio").object("output").values.pop("format", None)
        event.object("response").values.pop("output_audio_format", None)
        await super().on_response_create(event)

    async def on_output_audio_buffer_clear(self, event: JsonFields) -> None:
        self.out.clear_audio()
        if self.out.reply and self.out.reply.seconds:
            self.out.cancel()


class _TranscriptionEvents(_OnTracks, transcription.TranscriptionClientEvents):
    pass


class Call:
    """One peer connection and its session. It is in `worker.calls` for as long as it lasts."""

    def __init__(self, worker: Worker) -> None:
        self.id = worker.peers.new_id("rtc")
        self._worker, self._wire, self._track = worker, DataChannelWire(), PacedTrack()
        self._ended = asyncio.Event()

    async def start(self, offer: str, settings: RealtimeSettings) -> str:
        """Opens the session, and returns the answer to the offer. The call then runs in a task of its own."""
        worker, dictation = self._worker, "dictation" in settings.extra
        servers = [RTCIceServer(*server) for server in worker.config.ice_servers]  # None would mean Google's
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(worker.engine.open("webrtc", **settings.options()))
            self._connection = RTCPeerConnection(RTCConfiguration(iceServers=servers))
            stack.push_async_callback(self._disconnect)
            answer = await self._negotiate(offer)
            outbox = self._outbox = _CallOutbox(Socket(self._wire, worker, error_event), self._track)
            self._track.outbox = outbox
            self._events: ClientEvents = (
                _TranscriptionEvents(transcription.TranscriptionServerEvents(outbox, session, settings))
                if dictation
                else _CallClientEvents(_CallServerEvents(outbox, session, settings))
            )
            outbox.emit("session.created", session=self._events.report())
            worker.calls[self.id] = self
            self._task = asyncio.create_task(self._run(stack.pop_all()))
        return answer

    def hang_up(self) -> None:
        self._wire.lose()

    async def join(self, socket: Socket) -> None:
        """Lets a socket send events and see them, until it or the call ends."""
        controllers = self._outbox.controllers
        if len(controllers) >= MOST_CONTROLLERS:
            raise InvalidInput(f"a call may have at most {MOST_CONTROLLERS} controlling sockets")
        controllers.append(socket)
        try:
            Outbox(socket).emit("session.created", session=self._events.report())
            await until_first(self._events.listen(socket), self._ended.wait())
        finally:
            controllers.remove(socket)

    async def _negotiate(self, offer: str) -> str:
        connection = self._connection
        connection.on("datachannel", self._wire.attach)
        connection.on("connectionstatechange", self._on_state)
        try:
            await connection.setRemoteDescription(RTCSessionDescription(offer, "offer"))
            media = connection.getTransceivers()
            if [each.kind for each in media].count("audio") != 1:
                raise ValueError("it must have one audio section")
            for each in media:
                if each.kind == "audio":
                    self._microphone: MediaStreamTrack | None = each.receiver.track
                else:  # aiortc would decode it, and queue every frame
                    each.direction = "inactive"
            connection.addTrack(self._track)
            await connection.setLocalDescription(await connection.createAnswer())
        except Exception as error:  # aiortc's parser raises whatever a bad line runs into
            raise InvalidInput(f"the SDP offer cannot be used: {error or type(error).__name__}") from None
        return str(connection.localDescription.sdp)

    def _on_state(self) -> None:
        if self._connection.connectionState in ("failed", "closed"):
            self._wire.lose()

    async def _run(self, stack: AsyncExitStack) -> None:
        try:
            async with stack, self._outbox.socket.closing():
                await until_first(self._events.run(), self._listen(), self._watch_memory())
        finally:
            del self._worker.calls[self.id]
            self._track.outbox = None
            self._ended.set()

    async def _listen(self) -> None:
        seconds = self._worker.config.limits.opening_seconds
        if not await _until(lambda: self._connection.connectionState == "connected", seconds):
            raise Idle(f"the call did not connect within {seconds:g} s (limit: opening_seconds)")
        resampler, heard_until = av.AudioResampler("s16", "mono", OPENAI.rate), 0.0
        with suppress(MediaStreamError):
            while self._microphone:
                frame = await self._microphone.recv()
                assert isinstance(frame, av.AudioFrame)
                now = self._outbox.socket.sent_at = time.monotonic()  # a call with audio is not idle
                heard_until = max(heard_until, now) + frame.samples / frame.sample_rate * (1 - CLOCK_DRIFT)
                if heard_until > now + EARLY_SECONDS:  # aiortc would queue it without bound
                    raise TooFast(f"the track's audio is more than {EARLY_SECONDS} s ahead of the clock")
                with suppress(Closed, QueueFull, Unsupported):  # a track cannot be refused, even by a speech model
                    await self._events.hear(b"".join(each.to_ndarray().tobytes() for each in resampler.resample(frame)))
        await self._ended.wait()

    async def _watch_memory(self) -> None:
        """Counts the unplayed audio, and refuses an endless message: aiortc does not hold a client to its window."""
        account = self._worker.ledger.account(self._wire.fail)
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._connection.sctp and self._connection.sctp._advertised_rwnd < 0:
                raise TooLarge("the client has sent more than the data channel's window")
            account.set(self._track.unplayed_bytes)

    async def _disconnect(self) -> None:
        await _until(lambda: not self._wire.unsent_bytes, PARTING_SECONDS)
        self._connection.remove_all_listeners()
        await self._connection.close()
        self._worker.uncollected_calls += 1


async def _until(condition: Callable[[], object], seconds: float = float("inf")) -> bool:
    """Waits for something that aiortc or the track's clock brings about. False if it takes too long."""
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        await asyncio.sleep(0.02)
    return bool(condition())
