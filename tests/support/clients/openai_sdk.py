"""The `openai` package. It has no player, so playback and truncation are written here, as in any program using it."""

import asyncio
import base64
import io
from dataclasses import dataclass, field

import numpy as np
import soundfile
from caller import BYTES_A_SECOND, FRAME_BYTES, INSTRUCTIONS, KEY, OPENING, RATE, run
from openai import AsyncOpenAI


@dataclass
class Reply:
    item: str
    text: str = ""
    unplayed: bytearray = field(default_factory=bytearray)
    played_bytes: int = 0
    complete: bool = False


async def play(caller, reply):
    while reply.unplayed or not reply.complete:
        frame = reply.unplayed[:FRAME_BYTES]
        del reply.unplayed[:FRAME_BYTES]
        reply.played_bytes += len(frame)
        await (caller.play(frame) if frame else asyncio.sleep(0.02))
    caller.replied(reply.text, interrupted=False)


async def send(caller, connection):
    async for frame in caller.microphone():
        await connection.input_audio_buffer.append(audio=base64.b64encode(frame).decode())


async def receive(caller, connection):
    replies, reply, playing = {}, None, None
    async for event in connection:
        match event.type:
            case "response.output_item.added":
                reply = replies[event.item.id] = Reply(event.item.id)
                playing = asyncio.create_task(play(caller, reply))
            case "response.output_audio.delta":
                replies[event.item_id].unplayed += base64.b64decode(event.delta)
            case "response.output_audio_transcript.delta":
                replies[event.item_id].text += event.delta
            case "response.output_audio.done":
                replies[event.item_id].complete = True
            case "input_audio_buffer.speech_started" if playing and playing.cancel():
                played_ms = 1000 * reply.played_bytes // BYTES_A_SECOND
                await connection.conversation.item.truncate(item_id=reply.item, content_index=0, audio_end_ms=played_ms)
            case "conversation.item.truncated":
                caller.replied(replies[event.item_id].text, interrupted=True)
            case "conversation.item.input_audio_transcription.completed":
                caller.heard.append(event.transcript)
            case "error":
                caller.errors.append(event.error.message)
    caller.errors.append("the server closed the socket")


async def converse(caller, url):
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY)
    async with client.realtime.connect(model="gpt-realtime") as connection, asyncio.TaskGroup() as group:
        await connection.session.update(session={"type": "realtime", "instructions": INSTRUCTIONS})
        await connection.conversation.item.create(
            item={"type": "message", "role": "user", "content": [{"type": "input_text", "text": OPENING}]}
        )
        await connection.response.create()
        tasks = [group.create_task(work(caller, connection)) for work in (send, receive)]
        await caller.converse()
        for task in tasks:
            task.cancel()


async def speech(caller, url, text):
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        response = await client.audio.speech.create(model="gpt-4o-mini-tts", voice="alloy", input=text)
    samples, rate = soundfile.read(io.BytesIO(response.content), dtype="int16")
    assert rate == RATE, rate
    caller.keep(samples.tobytes())


async def live(caller, url):
    async def speak():
        async for frame in caller.microphone():
            await connection.session.input_audio.append(audio=base64.b64encode(frame).decode())

    async def listen():
        said, quiet_bytes = "", 0
        async for event in connection:
            match event.type:
                case "session.started":
                    await connection.session.commentary.append(content=OPENING, delegation_id=None)
                case "session.output_audio.delta":
                    caller.keep(pcm := base64.b64decode(event.delta))
                    quiet_bytes = 0 if any(pcm) else quiet_bytes + len(pcm)
                    if said and quiet_bytes > BYTES_A_SECOND:
                        caller.replied(said.strip(), interrupted=False)
                        said = ""
                case "session.output_transcript.delta":
                    said += event.delta
                case "session.input_transcript.delta":
                    caller.heard.append(event.delta)
                case "error":
                    caller.errors.append(event.error.message)
                case "session.closed":
                    return

    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY)
    async with client.live.connect() as connection, asyncio.TaskGroup() as group:
        await connection.session.start(session={"model": "gpt-live-1"})
        speaking, _ = group.create_task(speak()), group.create_task(listen())
        await caller.ask_once()
        speaking.cancel()
        await connection.session.close()


async def transcribe(caller, url):
    soundfile.write(file := io.BytesIO(), np.frombuffer(caller.question, "<i2"), RATE, format="MP3")
    request = {"model": "whisper-1", "file": ("question.mp3", file.getvalue())}
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        caller.heard.append((await client.audio.transcriptions.create(**request)).text)
        events = await client.audio.transcriptions.create(**request, stream=True)
        caller.heard += [event.text async for event in events if event.type == "transcript.text.done"]


run(converse, speech, live, transcribe)
