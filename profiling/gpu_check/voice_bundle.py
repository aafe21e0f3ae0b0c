"""A trained Piper voice that a machine with no network and no espeak can speak with, and the check that does so.

`make gpu-bundle` runs this module to write it: the default voice with its tensors in float16, which halves the file,
and the phonemes of a sentence.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import torch

from antiphon.api.runtime import Runtime
from antiphon.model_defs.loading.checkpoint import Checkpoint, read_json
from antiphon.model_defs.piper.catalog import DEFAULT_VOICE, HUB_VOICES, hub_path
from antiphon.profiling.benchmarks.codec_precision import SENTENCE, decibels
from antiphon.profiling.tables import Row
from antiphon.scheduler.events import Audio, Samples
from antiphon.scheduler.limits import Limits

PHONEMES = "phonemes.txt"
LEAST_DECIBELS = 50


def write(folder: Path) -> None:
    import onnx
    from piper.phonemize_espeak import EspeakPhonemizer

    hub, name = Checkpoint(HUB_VOICES), hub_path(DEFAULT_VOICE)
    model, settings = onnx.load(hub.file(name)), read_json(hub.file(f"{name}.json"))
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"), tensor.name))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / f"{DEFAULT_VOICE}.onnx")
    (folder / f"{DEFAULT_VOICE}.onnx.json").write_text(json.dumps(settings | {"phoneme_type": "text"}))
    (phonemes,) = EspeakPhonemizer().phonemize(settings["espeak"]["voice"], SENTENCE)
    (folder / PHONEMES).write_text("".join(phonemes), encoding="utf-8")


def check(folder: Path, device: torch.device, output: Path) -> Row:
    """Speaks the sentence to a WAV file at the device's default precision, and compares it with the CPU's float32."""
    (samples, rate), (exact, _) = _speak(folder, device, None), _speak(folder, torch.device("cpu"), "float32")
    with wave.open(str(output), "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    quality = decibels(exact, samples) if len(exact) == len(samples) else -np.inf
    return {
        "file": output.name,
        "seconds": len(samples) / rate,
        "dB against float32 on the CPU": quality,
        "passed": bool(quality >= LEAST_DECIBELS),
    }


def _speak(folder: Path, device: torch.device, precision: str | None) -> tuple[Samples, int]:
    with (
        Runtime("piper", weights=folder, device=device, precision=precision, limits=Limits(sessions=1)) as runtime,
        runtime.open(text=(folder / PHONEMES).read_text(encoding="utf-8"), seed=0) as session,
    ):
        session.send(None)
        chunks = [event for event in session if isinstance(event, Audio)]
    if session.done and session.done.error:
        raise session.done.error
    return np.concatenate([chunk.samples for chunk in chunks]), chunks[0].rate


if __name__ == "__main__":
    write(Path(sys.argv[1]))
