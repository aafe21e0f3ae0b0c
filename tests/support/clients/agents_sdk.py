"""OpenAI's Agents SDK as a restaurant's agent, on a G.711 line. `book` speaks the files of FOLDER/lines.json in turn.

Each line has a file of mu-law audio, the number of answers that must have begun before it, and whether it is spoken
over the last of those.
"""

import asyncio
import json
import time

from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimePlaybackTracker, RealtimeRunner
from caller import KEY, run

RATE = 8000
FRAME = 160
SILENCE = b"\xff"


class Line:
    """Both directions of the call, 20 ms at a time."""

    def __init__(self):
        self.tracker = RealtimePlaybackTracker()
        self.unspoken, self.unplayed, self.played = bytearray(), {}, {}  # the last two by item
        self.finished = set()

    async def carry(self, session):
        due = time.monotonic()
        while True:
            await session.send_audio(bytes(self.unspoken[:FRAME]).ljust(FRAME, SILENCE))
            del self.unspoken[:FRAME]
            if item := next((item for item, audio in self.unplayed.items() if audio), None):
                frame = bytes(self.unplayed[item][:FRAME])
                del self.unplayed[item][:FRAME]
                self.played[item] = self.played.get(item, b"") + frame
                self.tracker.on_play_bytes(item, 0, frame)
            await asyncio.sleep((due := due + FRAME / RATE) - time.monotonic())

    async def wait(self, answers, over):
        while True:
            item = list(self.played)[-1] if len(self.played) >= answers else None
            done = item in self.finished and not self.unplayed[item]
            if not self.unspoken and item and (len(self.played[item]) > RATE if over else done):
                return
            await asyncio.sleep(0.02)


async def follow(caller, session, line):
    async for event in session:
        match event.type:
            case "audio":
                line.unplayed.setdefault(event.item_id, bytearray()).extend(event.audio.data)
            case "audio_end":
                line.finished.add(event.item_id)
            case "audio_interrupted" if line.unplayed.get(event.item_id):
                line.unplayed[event.item_id].clear()
                caller.replied(list(line.played).index(event.item_id), interrupted=True)
            case "history_updated":
                spoken = [item.content[0] for item in event.history if getattr(item, "role", None) == "user"]
                caller.heard[:] = [part.transcript for part in spoken if part.type == "input_audio"]
            case "error":
                caller.errors.append(str(event.error))


async def book(caller, url):
    @function_tool
    def book_table(people: int, day: str, phone: str) -> str:
        """Books a table."""
        caller.replied({"people": people, "day": day, "phone": phone}, interrupted=False)
        return json.dumps({"booked": True, "phone": phone})

    set_tracing_disabled(True)
    line, telephone = Line(), {"input_audio_format": "g711_ulaw", "output_audio_format": "g711_ulaw"}
    agent = RealtimeAgent(name="Host", instructions="You take bookings.", tools=[book_table])
    model = {"api_key": KEY, "url": f"ws{url[4:]}/v1/realtime", "playback_tracker": line.tracker}
    session = await RealtimeRunner(agent, config={"model_settings": telephone}).run(model_config=model)
    async with session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in (line.carry(session), follow(caller, session, line))]
        await session.send_message("The phone rings.")
        try:
            for name, answers, over in json.loads((caller.folder / "lines.json").read_text()):
                await line.wait(answers, over)
                line.unspoken += (caller.folder / name).read_bytes()
        finally:
            for number, audio in enumerate(line.played.values()):
                (caller.folder / f"answer-{number}.ulaw").write_bytes(audio)
        for task in tasks:
            task.cancel()


run(book)
