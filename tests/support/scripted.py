"""The serve script, with a tiny model that is made to say something that a test can check."""

import json
import sys
import threading
from collections import deque
from unittest import mock

from serving import tiny

PROMPT = "the thinker was given "
FATAL = "Lose the device."
HANGS = "Hang the device."


def scripted(model, *flags, **how):
    return tiny(model, *flags, program=("-c", "import scripted; scripted.main()"), **how)


def last_prompt(server):
    """As cascade's thinker read it. The request makes sure that the log has caught up."""
    server.http.get("/metrics")
    return json.loads(next(line for line in reversed(server.lines) if line.startswith(PROMPT))[len(PROMPT) :])


def main():
    from antiphon.cli import main, serve

    serve.load_backend = load
    sys.exit(main(["serve", *sys.argv[1:]]))


def load(model, **arguments):
    from antiphon import Runtime

    runtime = Runtime(model, **arguments)
    {"cascade": _cascade, "minicpm-o": _minicpm, "voicechat": _voicechat}[model](runtime)
    return runtime._backend


def _cascade(runtime):
    """Logs each prompt. FATAL stops the engine's thread, and HANGS holds it."""
    from antiphon.model_defs.cascade.chat import Chat

    prompt = Chat._prompt

    def logged(chat, writing):
        tokens = prompt(chat, writing)
        text = runtime._backend.model.thinker.format.tokenizer.decode(tokens)
        print(PROMPT + json.dumps(text), file=sys.stderr, flush=True)
        if FATAL in text:
            runtime._backend.engine.memory.follow = mock.Mock(side_effect=RuntimeError("the device is lost"))
        if HANGS in text:
            threading.Event().wait()
        return tokens

    Chat._prompt = logged


def _minicpm(runtime):
    """It repeats the user's text. The script is shared, so one call at a time."""
    from minicpm_script import Script

    from antiphon.model_defs.minicpm_o.context import Context

    script, read = Script(runtime), Context.read
    script.thinker._choose = script.choose

    async def repeating(context, text):
        script.wishes.clear()
        script.answer(text)
        await read(context, text)

    Context.read = repeating


def _voicechat(runtime):
    """It calls a tool at the start of a call, and then says whatever its function channel was fed."""
    import torch

    parts, pad, start, end = runtime._backend.model.parts, 12, 20, 21
    call = [start, *parts.plain.encode('{"name": "clock", "arguments": {"zone": "UTC"}}').ids, end]
    to_write, to_say, last_position = deque(), deque(), [-9]

    def think(slots, heard, last, position):
        if position.item() != last_position[0] + 1:
            to_write.clear()
            to_write.extend([*call, pad])
        last_position[0] = position.item()
        if to_write:
            return torch.tensor([[pad, to_write.popleft()]])
        if (fed := last[0, 1].item()) != pad:
            to_say.append(fed)
        return torch.tensor([[to_say.popleft() if to_say and fed == pad else pad, pad]])

    parts.tick.thinker = mock.Mock(side_effect=think, backbone=parts.tick.thinker.backbone)
