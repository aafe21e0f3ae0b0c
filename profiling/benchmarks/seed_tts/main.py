"""Seed-TTS: a model reads each target's text aloud, and is timed and transcribed. See docs/reference/seed-tts.md."""

import asyncio
import logging
import os
import random
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from antiphon.api.backend import Backend
from antiphon.audio.files import wav_writer
from antiphon.engine.devices import choose_precision
from antiphon.model_defs.loading.checkpoint import GENERATED
from antiphon.model_defs.registry import find_model
from antiphon.profiling.benchmarks.seed_tts.session import Answer, speak
from antiphon.profiling.benchmarks.seed_tts.targets import Target, find_list, language_of, read_targets
from antiphon.profiling.benchmarks.seed_tts.wer import RECOGNISERS, Recogniser, error_rate
from antiphon.profiling.load.dialers import Dialer, Local
from antiphon.profiling.load.remote_dialer import Remote
from antiphon.profiling.tables import Row, markdown
from antiphon.scheduler.errors import InvalidInput, Unsupported
from antiphon.scheduler.limits import Limits

Report = dict[str, Any]

_COLUMNS = "run status first_text_ms first_audio_ms audio_seconds real_time_factor underruns wer"

log = logging.getLogger("antiphon")


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The flags of `antiphon bench seed-tts`."""

    model: str
    weights: str | Mapping[str, str] | None
    precision: str | None
    language: str | None
    count: int  # 0 is every target
    shuffle: bool
    seed: int
    concurrency: int
    warmups: int
    runs: int
    timeout: float
    recogniser: str | None
    url: str | None = None

    @property
    def generated(self) -> bool:
        sources = self.weights.values() if isinstance(self.weights, Mapping) else [self.weights]
        return any(source in (*GENERATED, "generated") for source in sources)


def run(path: Path, output: Path, device: torch.device, settings: Flags, api_key: str | None = None) -> Report:
    """Writes the audio under `output`. A target that fails is a row of the report, and raises nothing."""
    remote = Remote(settings.url, settings.model, api_key) if settings.url else None
    if remote:
        settings = replace(settings, model=remote.name, weights="generated" if remote.generated else None)
    if not (model := find_model(settings.model)).takes("text"):
        raise Unsupported(f"{settings.model} only listens, so it cannot be given text to read")
    clones, precision = model.clones, None if remote else choose_precision(settings.precision, device)
    path = find_list(path, settings.language)
    listed = read_targets(path)
    targets = random.Random(settings.seed).sample(listed, len(listed)) if settings.shuffle else listed
    targets = targets[: settings.count or None]
    if clones and (lost := next((target for target in targets if not os.path.isfile(target.clip)), None)):
        raise InvalidInput(f"{path}, line {lost.line}: the prompt clip is not at {lost.clip}, nor beside the list")
    jobs = [(target, number) for number in range(1, settings.runs + 1) for target in targets]
    _make_room([_audio_path(output, *job) for job in jobs], listed)

    language, recogniser = settings.language or language_of(listed), None
    if not settings.generated and settings.recogniser != "none":
        recogniser = settings.recogniser or RECOGNISERS[device.type]
        log.info("loading the recogniser (%s)", recogniser)
    recognise = recogniser and Recogniser(recogniser, language, device)  # first, so that no long run is lost to it
    with nullcontext(remote) if remote else _local(device, settings, min(settings.concurrency, len(jobs))) as dialer:
        rows = asyncio.run(_measure(dialer, jobs, output, settings))
    for number, row in enumerate(rows, 1):
        if recognise and not row["failure"]:
            log.info("transcribing %d of %d", number, len(rows))
            row["heard"] = recognise(output / row["audio"])
            row["wer"] = error_rate(row["text"], row["heard"], language)
    chosen = {"language": language, "recogniser": recogniser, "precision": precision, "count": len(targets)}
    return {
        "settings": asdict(settings) | chosen | {"list": str(path), "cloned": clones},
        "notes": _notes(settings, clones, recogniser, language),
        "summary": _summary(rows),
        "rows": rows,
    }


def as_text(report: Report) -> str:
    rows = [{"target": row["name"]} | {key: row[key] for key in _COLUMNS.split()} for row in report["rows"]]
    summary = [{"figure": key, "value": value} for key, value in report["summary"].items()]
    return "\n\n".join([markdown(rows + summary), "\n".join(report["notes"])])


def _audio_path(output: Path, target: Target, run: int) -> Path:
    """Where a target's audio goes. The first run is laid out as seed-tts-eval's own scripts expect."""
    return output / (f"run-{run}" if run > 1 else "") / f"{target.name}.wav"


def _make_room(paths: list[Path], listed: list[Target]) -> None:
    clips = {os.path.realpath(target.clip) for target in listed if os.path.isfile(target.clip)}
    if taken := next((path for path in paths if os.path.realpath(path) in clips), None):
        raise InvalidInput(f"{taken} is a prompt clip, and an answer would replace it: name another folder with -o")
    for folder in sorted({path.parent for path in paths}):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot make the folder {folder}: {(error.strerror or str(error)).lower()}") from error


@contextmanager
def _local(device: torch.device, settings: Flags, sessions: int) -> Iterator[Dialer]:
    weights, limits = settings.weights, Limits(sessions=sessions)
    with Backend(
        settings.model, weights=weights, device=device, precision=settings.precision, limits=limits
    ) as backend:
        yield Local(backend)


async def _measure(dialer: Dialer, jobs: list[tuple[Target, int]], output: Path, settings: Flags) -> list[Row]:
    places = asyncio.Semaphore(settings.concurrency)

    async def measured(index: int, target: Target, number: int) -> Row:
        async with places:
            log.info("speaking %d of %d", index + 1, len(jobs))
            answer = await speak(dialer, target, settings.seed + number - 1, settings.timeout)
        path = _audio_path(output, target, number)
        await asyncio.to_thread(_save, answer, path)
        return _row(target, number, answer, path.relative_to(output))

    for number in range(settings.warmups):
        log.info("warming up, %d of %d", number + 1, settings.warmups)
        await speak(dialer, jobs[0][0], settings.seed, settings.timeout)
    return await asyncio.gather(*(measured(index, *job) for index, job in enumerate(jobs)))


def _save(answer: Answer, path: Path) -> None:
    if answer.audio:
        with wav_writer(path, answer.audio[0][1].rate) as write:
            for _, chunk in answer.audio:
                write(chunk.samples, chunk.rate)
    else:
        path.unlink(missing_ok=True)  # an earlier benchmark's would pass for this one's


def _row(target: Target, run: int, answer: Answer, path: Path) -> Row:
    def milliseconds(seconds: float | None) -> float | None:
        return None if seconds is None else seconds * 1000

    arrivals = [arrival for arrival, _ in answer.audio]
    return {
        "id": target.id,
        "name": target.name,
        "run": run,
        "status": "failed" if answer.failure else str(answer.reason),
        "failure": answer.failure,
        "open_ms": milliseconds(answer.open_seconds),
        "first_text_ms": milliseconds(answer.first_text),
        "first_audio_ms": milliseconds(min(arrivals, default=None)),
        "audio_seconds": answer.audio_seconds,
        "real_time_factor": arrivals[-1] / answer.audio_seconds if arrivals else None,
        "underruns": len(answer.stalls),
        "underrun_seconds": sum(answer.stalls),
        "wer": None,
        "text": target.text,
        "reply": answer.text.strip(),
        "heard": None,
        "audio": str(path) if arrivals else None,
    }


def _summary(rows: list[Row]) -> Row:
    completed = [row for row in rows if not row["failure"]]

    def figures(key: str) -> list[float]:
        return [row[key] for row in completed if row[key] is not None]

    summary: Row = {
        "targets": len(rows),
        "completed": len(completed),
        "capped": sum(row["status"] == "capped" for row in rows),
        "failed": len(rows) - len(completed),
    }
    for key in ("first_text_ms", "first_audio_ms", "real_time_factor"):
        summary[f"mean_{key}"] = statistics.fmean(values) if (values := figures(key)) else None
        summary[f"worst_{key}"] = max(values, default=None)
    return summary | {
        "underruns": sum(row["underruns"] for row in rows),
        "targets_with_underruns": sum(row["underruns"] > 0 for row in rows),
        "wer": statistics.fmean(values) if (values := figures("wer")) else None,
    }


def _notes(settings: Flags, clones: bool, recogniser: str | None, language: str) -> list[str]:
    voice = f"{settings.model} cannot clone a voice, so it spoke in its own."
    if clones:
        voice = f"{settings.model} was given each target's prompt clip as its voice."
    if not recogniser:
        cause = "the weights are generated, so the audio is noise" if settings.generated else "there is no recogniser"
        return [voice, f"WER is not measured: {cause}."]
    unit, published = ("characters", "paraformer-zh") if language == "zh" else ("words", "whisper-large-v3")
    return [
        voice,
        f"WER is the mean over completed targets, by {unit}, as {recogniser} heard them.",
        f"Published figures use {published}, and only those of one recogniser can be compared.",
    ]
