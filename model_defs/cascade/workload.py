"""A typical call: any sound is a question, and its answer is one sentence."""

import numpy as np

from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import Script, ScriptedTokens, StageRate, Workload
from antiphon.model_defs.cascade.thinker import Thinker
from antiphon.model_defs.hearing.transcriber import Transcriber
from antiphon.model_defs.hearing.vad import VoiceActivity
from antiphon.model_defs.piper.model import voice_workload
from antiphon.model_defs.piper.voice import Voice
from antiphon.scheduler.events import Samples

QUESTION = "Elephants?"
ANSWER = "They are the largest animals on land, and they never forget a friend."
TOKENS_PER_SECOND = 4


def _hear_any_sound(slot: int, frames: Samples) -> Samples:
    return np.asarray(frames.any(1), np.float32)


def workload(vad: VoiceActivity, ear: Transcriber, thinker: Thinker | None, voice: Voice) -> Workload:
    question = [*ear.tokenizer.encode(QUESTION, add_special_tokens=False).ids, ear.end]
    heard, written, speaking = ScriptedTokens(), ScriptedTokens(), voice_workload(voice)
    scripts: dict[Stage, Script] = {
        vad: _hear_any_sound,
        ear: lambda slot, *_: (*heard.begin(slot, question), 0.0, np.ones(1), 0.0),
        ear.step: heard.step,
    }
    rates = {vad: StageRate(vad.live_calls_per_second), ear.step: StageRate(TOKENS_PER_SECOND)}
    if thinker:
        answer = [*thinker.format.plain(ANSWER), min(thinker.stops)]
        scripts |= {thinker: lambda slot, *_: written.begin(slot, answer), thinker.step: written.step}
        rates[thinker.step] = StageRate(TOKENS_PER_SECOND)
    return Workload({**rates, **speaking.rates}, {**scripts, **speaking.scripts})
